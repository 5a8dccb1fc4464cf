"""Who is asking, and which sandbox they may touch."""

from __future__ import annotations

import hmac
from collections.abc import Callable

from opentelemetry import trace
from starlette.requests import Request

from ringfence.server.accounts import Entry
from ringfence.server.errors import HttpError
from ringfence.server.fleet import Fleet
from ringfence.server.hosted import Hosted, not_found
from ringfence.server.keys import Key


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


def max_upload(request: Request) -> int:
    """The most bytes in one upload, before and after decompression."""
    limit: int = request.app.state.max_upload
    return limit


def key_for(request: Request) -> Key:
    headers = request.headers
    # Prometheus can send only the second.
    given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if (key := fleet_of(request).keys.check(given)) is None:
        raise HttpError(401, "the key is missing or wrong; set E2B_API_KEY to one of this server's")
    trace.get_current_span().set_attribute("ringfence.owner", key.name)
    return key


async def sandbox_for(request: Request) -> Hosted:
    """The sandbox of a data request. A wrong token is told what a wrong id is."""
    headers, fleet = request.headers, fleet_of(request)
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not token:
        raise HttpError(401, "the sandbox's access token is missing; send X-Access-Token")
    sandbox_id = headers.get("e2b-sandbox-id", "")
    entry = fleet.entries.get(sandbox_id)
    if entry and hmac.compare_digest(entry.record.token.encode(), token.encode()):
        # To ask whether it runs is no reason to resume it.
        return await _running(fleet, entry, may_resume=request.url.path != "/health")
    raise not_found(sandbox_id)


async def sandbox_signed(request: Request, signed_with: Callable[[str], bool]) -> Hosted:
    """The sandbox whose access token `signed_with` accepts, for a URL that names none."""
    fleet = fleet_of(request)
    for entry in fleet.entries.values():
        if signed_with(entry.record.token):
            return await _running(fleet, entry, may_resume=True)
    raise HttpError(401, "the URL's signature is wrong, or its sandbox has ended")


async def saves_done(request: Request, hosted: Hosted) -> None:
    """For a write that was admitted a while ago, and that a pause since begun would lose."""
    if entry := fleet_of(request).entries.get(hosted.id):
        async with entry.turn:
            pass
    if hosted.ended.is_set():
        raise not_found(hosted.id)


async def _running(fleet: Fleet, entry: Entry, *, may_resume: bool) -> Hosted:
    record = entry.record
    # While it is being saved, this waits: a write that a pause then lost would seem to have worked.
    async with entry.turn:
        key = fleet.keys.by_name.get(record.owner)
        is_paused = not entry.hosted and record.id in fleet.entries
        if key and is_paused and may_resume and record.auto_resume:
            await fleet.resume(key, entry, None)
        if not entry.hosted or entry.hosted.is_broken:
            raise not_found(record.id)
        trace.get_current_span().set_attributes(
            {"ringfence.owner": record.owner, "ringfence.sandbox": record.id}
        )
        return entry.hosted
