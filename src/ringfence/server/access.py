"""Who is asking, and which sandbox they may touch."""

from __future__ import annotations

import hmac
from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.requests import Request

from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted, not_found
from ringfence.server.keys import Key

if TYPE_CHECKING:
    from ringfence.server.fleet import Fleet


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


def max_upload(request: Request) -> int:
    """The most bytes in one upload, before and after decompression."""
    return 1 << 30


def key_for(request: Request) -> Key:
    key = fleet_of(request).keys.check(request.headers.get("x-api-key"))
    if key is None:
        raise HttpError(401, "the key is missing or wrong; set E2B_API_KEY to one of this server's")
    return key


async def sandbox_for(request: Request) -> Hosted:
    """The sandbox of a data request. A wrong token is told what a wrong id is."""
    headers = request.headers
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not token:
        raise HttpError(401, "the sandbox's access token is missing; send X-Access-Token")
    sandbox_id = headers.get("e2b-sandbox-id", "")
    hosted = fleet_of(request).running.get(sandbox_id)
    if hosted and hmac.compare_digest(hosted.access_token.encode(), token.encode()):
        return hosted
    raise not_found(sandbox_id)


async def sandbox_signed(request: Request, signed_with: Callable[[str], bool]) -> Hosted:
    """The sandbox whose access token `signed_with` accepts, for a URL that names none."""
    for hosted in fleet_of(request).running.values():
        if signed_with(hosted.access_token):
            return hosted
    raise HttpError(401, "the URL's signature is wrong, or its sandbox has ended")
