"""`/files`: a file's content, out and in, with the sandbox's token or by a signed URL."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import posixpath
import re
import time
import urllib.parse
from collections.abc import AsyncGenerator
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ringfence.sandbox.files import transfer
from ringfence.sandbox.runtime import waiting
from ringfence.server import access, bodies
from ringfence.server.envd import refusals
from ringfence.server.envd.allowances import Allowances
from ringfence.server.envd.places import Places
from ringfence.server.envd.streaming import Streamed
from ringfence.server.envd.upload import Upload
from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted
from ringfence.server.routes import Route, answer

MAX_METADATA = 2048  # bytes of keys and values; ext4 has one block for a file's attributes
_METADATA_HEADER = "x-metadata-"
_BYTES = "application/octet-stream"


class Written(msgspec.Struct):
    name: str
    path: str
    # Left out when empty: older SDKs refuse a field that they don't know.
    metadata: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    type: str = "file"


async def _admit(request: Request, operation: str) -> Hosted:
    signed = "signature" in request.query_params
    hosted = await (_signed_for(request, operation) if signed else access.sandbox_for(request))
    refusals.check_user(request)
    return hosted


async def _signed_for(request: Request, operation: str) -> Hosted:
    query = request.query_params
    given, expiry = query["signature"].encode(), query.get("signature_expiration")
    # Digits only, or whoever holds one URL could extend its hash to sign another time.
    if expiry is not None and not (
        re.fullmatch("[0-9]{1,19}", expiry) and int(expiry) >= int(time.time())
    ):
        raise HttpError(401, "the URL's signature has expired; ask for a new URL")
    # Hashed once, since every sandbox's token is tried.
    start = hashlib.sha256(
        f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode()
    )

    def signed_with(token: str) -> bool:
        whole = start.copy()
        whole.update((f"{token}:{expiry}" if expiry else token).encode())
        return hmac.compare_digest(b"v1_" + base64.b64encode(whole.digest()).rstrip(b"="), given)

    return await access.sandbox_signed(request, signed_with)


async def download(request: Request) -> Response:
    hosted = await _admit(request, "read")
    places = Places(hosted)
    path = places.resolve(request.query_params.get("path", ""))

    async def content() -> AsyncGenerator[bytes, None]:
        with refusals.translated(hosted):
            async with contextlib.aclosing(places.content(path)) as pieces:
                async for piece in pieces:
                    yield piece

    # A browser must not run what a sandbox wrote as a page of this server's.
    name = urllib.parse.quote(posixpath.basename(path), safe="")
    headers = {
        "content-type": _BYTES,
        "content-disposition": f"attachment; filename*=utf-8''{name}",
        "x-content-type-options": "nosniff",
    }
    return await Streamed(content(), headers).begun()


async def upload(request: Request) -> Response:
    hosted = await _admit(request, "write")
    places, allowances, metadata = Places(hosted), hosted.attached(Allowances), _metadata(request)
    limit, headers, spooled = access.max_upload(request), request.headers, allowances.spooled
    spooled.limit = max(spooled.limit, limit)
    form = headers.get("content-type", ""), headers.get("content-encoding", "identity").lower()
    async with allowances.transfers.turn(), contextlib.AsyncExitStack() as held:
        taken = held.enter_context(contextlib.closing(Upload(*form, limit, hosted.box.policy.disk)))
        count = held.enter_context(spooled.varying())
        async for chunk in bodies.chunks(request, limit):
            steps = taken.feed(chunk)
            while size := await waiting.offload(partial(next, steps, 0), finish=True):
                count(size)
        taken.finish()
        paths = [places.resolve(name) for name in _names(request, taken)]
        await access.saves_done(request, hosted)
        with refusals.translated(hosted):
            pieces = transfer.gather(taken.as_records(paths))
            await places.store(paths, pieces, taken.size, metadata)
    told = metadata or msgspec.UNSET
    written = [Written(posixpath.basename(path), path, told) for path in paths]
    return answer(written)


def _names(request: Request, taken: Upload) -> list[str]:
    """A path in the query wins, since it is what a signature covers."""
    names = [part.name for part in taken.parts]
    if path := request.query_params.get("path"):
        if len(names) > 1:
            raise HttpError(400, "the URL names one path, but the form has several files")
        return [path]
    if not all(names):
        raise HttpError(400, "the upload has no path; give one in the query, or a file name")
    return names


def _metadata(request: Request) -> dict[str, str]:
    found = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in request.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    size = sum(len(key) + len(value) for key, value in found.items())
    if size > MAX_METADATA or not all(0 < len(key) <= 200 for key in found):
        raise HttpError(400, f"metadata has at most {MAX_METADATA} bytes, and keys of 1 to 200")
    return found


_QUERY = ("path", "username", "signature", "signature_expiration")
ROUTES = [
    Route("GET", "/files", download, "Read a file.", answer=_BYTES, query=_QUERY),
    Route(
        "POST",
        "/files",
        upload,
        "Write a file, or those of a multipart form. The body may be gzipped.",
        body=_BYTES,
        answer=list[Written],
        query=_QUERY,
    ),
]
