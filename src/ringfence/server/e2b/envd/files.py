"""`/files`: downloads and uploads, authorised by the sandbox's token or by a signed URL."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import posixpath
import re
import tempfile
import time
import urllib.parse
import zlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response

from ringfence import waiting
from ringfence.guest.files import records
from ringfence.policy import format_size
from ringfence.sandbox.files import transfer
from ringfence.server.e2b import access
from ringfence.server.e2b.envd import rpc
from ringfence.server.e2b.envd.file_jobs import FileJobs
from ringfence.server.e2b.instance import Instance, Quotas
from ringfence.server.e2b.routes import Route, StreamedResponse, answer
from ringfence.server.http import HttpError, body_chunks

MAX_PARTS = 4096
MAX_PART_HEADERS = 16 << 10
_STEP = 1 << 20
MAX_METADATA = 2048  # bytes of keys and values; ext4 has one block for a file's attributes
_METADATA_HEADER = "x-metadata-"
_BYTES = "application/octet-stream"


@dataclass
class Part:
    name: str
    size: int = 0


class Upload:
    """Decodes an upload into a temporary file, so that one that fails midway replaces nothing.

    Its decompressed size is held to the server's `limit` and the sandbox's `disk`. Its methods may
    block, so `feed` is run on a thread.
    """

    def __init__(self, content_type: str, encoding: str, limit: int, disk: int | None) -> None:
        if encoding not in ("identity", "gzip"):
            raise HttpError(415, "an upload's Content-Encoding can be only gzip")
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16) if encoding == "gzip" else None
        self._limit, self._disk = limit, disk
        self.size = 0
        self.parts: list[Part] = []
        kind, options = parse_options_header(content_type)
        self._form = None
        self._whole = kind.lower() != b"multipart/form-data"
        if self._whole:
            self.parts.append(Part(""))
        else:
            self._form = self._parser(options.get(b"boundary", b""))
        self._headers = bytearray()
        self._spool = tempfile.SpooledTemporaryFile(records.CHUNK)  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def feed(self, data: bytes) -> Iterator[int]:
        """Take `data` in steps of bounded work, giving the size so far after each."""
        try:
            for piece in self._inflated(data):
                self._grow(len(piece))
                if self._form:
                    self._form.write(piece)
                else:
                    self._append(piece)
                yield self.size
        except zlib.error:
            raise HttpError(400, "the upload is no valid gzip") from None
        except FormParserError:
            raise HttpError(400, "the upload is no valid multipart form") from None
        except OSError:
            raise HttpError(507, "the server has no room for the upload; try again") from None

    def finish(self) -> None:
        if not self._whole or (self._inflater and not self._inflater.eof):
            raise HttpError(400, "the upload ends too soon")
        if not self.parts:
            raise HttpError(400, "the form has no part named `file`")

    def as_records(self, paths: list[str]) -> Iterator[bytes]:
        self._spool.seek(0)
        for path, part in zip(paths, self.parts, strict=True):
            yield records.Record(records.TEXT, path, size=part.size).pack()
            for start in range(0, part.size, records.CHUNK):
                yield self._spool.read(min(records.CHUNK, part.size - start))

    def _grow(self, more: int) -> None:
        self.size += more
        if self.size > self._limit:
            raise HttpError(413, f"the upload is over the limit of {format_size(self._limit)}")
        if self._disk is not None and self.size > self._disk:
            raise HttpError(507, f"the upload is over `disk`, which is {format_size(self._disk)}")

    def _inflated(self, data: bytes) -> Iterator[bytes]:
        if not self._inflater:
            yield data
            return
        while piece := self._inflater.decompress(data, _STEP):
            yield piece
            data = self._inflater.unconsumed_tail
        if self._inflater.unused_data:
            raise HttpError(400, "the upload goes on after the end of its gzip")

    def _append(self, data: bytes) -> None:
        self._spool.write(data)
        self.parts[-1].size += len(data)

    def _parser(self, boundary: bytes) -> MultipartParser:
        if not 0 < len(boundary) <= 70:
            raise HttpError(400, "the form's boundary must have 1 to 70 characters")
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._on_header(b"\n", 0, 1),
                "on_headers_finished": self._on_part,
                "on_part_data": lambda data, start, end: self._append(data[start:end]),
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > MAX_PART_HEADERS:
            raise HttpError(400, f"a part's headers are over {MAX_PART_HEADERS} bytes")

    def _on_part(self) -> None:
        if len(self.parts) >= MAX_PARTS:
            raise HttpError(413, f"an upload has at most {MAX_PARTS} files; send several")
        name, options = b"content-disposition", {}
        for line in bytes(self._headers).split(b"\n"):
            if line.lower().startswith(name):
                options = parse_options_header(line[len(name) :])[1]
        self._headers.clear()
        if options.get(b"name") != b"file":
            raise HttpError(400, "each part of the form must be named `file`")
        try:
            self.parts.append(Part(options.get(b"filename", b"").decode()))
        except UnicodeError:
            raise HttpError(400, "a part's file name is not UTF-8") from None

    def _on_end(self) -> None:
        self._whole = True


class Written(msgspec.Struct):
    name: str
    path: str
    # Left out when empty: older SDKs refuse a field that they don't know.
    metadata: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    type: str = "file"


async def _admit(request: Request, operation: str) -> Instance:
    signed = "signature" in request.query_params
    instance = await (_signed_for(request, operation) if signed else access.sandbox_for(request))
    rpc.check_user(request)
    return instance


async def _signed_for(request: Request, operation: str) -> Instance:
    query = request.query_params
    given, expiry = query["signature"].encode(), query.get("signature_expiration")
    # Digits only, or a length-extension attack on one URL could sign another expiry time.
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
    instance = await _admit(request, "read")
    jobs = FileJobs(instance)
    path = jobs.resolve(request.query_params.get("path", ""))

    async def content() -> AsyncGenerator[bytes, None]:
        with rpc.translated(instance):
            async with contextlib.aclosing(jobs.content(path)) as pieces:
                async for piece in pieces:
                    yield piece

    # A browser must not run what a sandbox wrote as a page of this server's.
    name = urllib.parse.quote(posixpath.basename(path), safe="")
    headers = {
        "content-type": _BYTES,
        "content-disposition": f"attachment; filename*=utf-8''{name}",
        "x-content-type-options": "nosniff",
    }
    return await StreamedResponse(content(), headers).begun()


async def upload(request: Request) -> Response:
    instance = await _admit(request, "write")
    jobs, quotas, metadata = FileJobs(instance), instance.attached(Quotas), _metadata(request)
    limit, headers, spooled = access.max_upload(request), request.headers, quotas.spooled
    spooled.limit = max(spooled.limit, limit)
    form = headers.get("content-type", ""), headers.get("content-encoding", "identity").lower()
    async with quotas.transfers.slot(), contextlib.AsyncExitStack() as held:
        taken = held.enter_context(
            contextlib.closing(Upload(*form, limit, instance.box.policy.disk))
        )
        count = held.enter_context(spooled.varying())
        async for chunk in body_chunks(request, limit):
            steps = taken.feed(chunk)
            while size := await waiting.offload(partial(next, steps, 0), finish=True):
                count(size)
        taken.finish()
        paths = [jobs.resolve(name) for name in _names(request, taken)]
        await access.saves_done(request, instance)
        with rpc.translated(instance):
            pieces = transfer.gather(taken.as_records(paths))
            await jobs.store(paths, pieces, taken.size, metadata)
    echoed = metadata or msgspec.UNSET
    written = [Written(posixpath.basename(path), path, echoed) for path in paths]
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
