"""Authenticates a request by API key or by a sandbox's access token, and finds its sandbox."""

from __future__ import annotations

import hmac
from collections.abc import Callable

from opentelemetry import trace
from starlette.requests import Request

from ringfence.server.e2b.instance import Instance, not_found
from ringfence.server.e2b.registry import RegisteredSandbox, Registry
from ringfence.server.http import HttpError
from ringfence.server.keys import Key


def registry_of(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


def max_upload(request: Request) -> int:
    """The most bytes in one upload, before and after decompression."""
    limit: int = request.app.state.max_upload
    return limit


def key_for(request: Request) -> Key:
    headers = request.headers
    # Prometheus can send only the Authorization header.
    given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if (key := registry_of(request).keys.check(given)) is None:
        raise HttpError(401, "the key is missing or wrong; set E2B_API_KEY to one of this server's")
    trace.get_current_span().set_attribute("ringfence.owner", key.name)
    return key


async def sandbox_for(request: Request) -> Instance:
    """The sandbox that a data request names. A wrong token gets the same error as a wrong id."""
    headers, registry = request.headers, registry_of(request)
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not token:
        raise HttpError(401, "the sandbox's access token is missing; send X-Access-Token")
    sandbox_id = headers.get("e2b-sandbox-id", "")
    entry = registry.entries.get(sandbox_id)
    if entry and hmac.compare_digest(entry.record.token.encode(), token.encode()):
        # A health check doesn't resume a paused sandbox.
        return await _running(registry, entry, may_resume=request.url.path != "/health")
    raise not_found(sandbox_id)


async def sandbox_signed(request: Request, signed_with: Callable[[str], bool]) -> Instance:
    """The sandbox whose access token `signed_with` accepts, for a URL that names none."""
    registry = registry_of(request)
    for entry in registry.entries.values():
        if signed_with(entry.record.token):
            return await _running(registry, entry, may_resume=True)
    raise HttpError(401, "the URL's signature is wrong, or its sandbox has ended")


async def saves_done(request: Request, instance: Instance) -> None:
    """Wait out any save that is in progress, and raise if it paused the sandbox.

    A slow upload calls this before it writes, or it would report success for a file that is lost.
    """
    if entry := registry_of(request).entries.get(instance.id):
        async with entry.lock:
            pass
    if instance.ended.is_set():
        raise not_found(instance.id)


async def _running(registry: Registry, entry: RegisteredSandbox, *, may_resume: bool) -> Instance:
    record = entry.record
    # Wait for any save, or a write could succeed and then be lost by the pause.
    async with entry.lock:
        key = registry.keys.by_name.get(record.owner)
        is_paused = not entry.instance and record.id in registry.entries
        if key and is_paused and may_resume and record.auto_resume:
            await registry.resume(key, entry, None)
        if not entry.instance or entry.instance.is_broken:
            raise not_found(record.id)
        trace.get_current_span().set_attributes(
            {"ringfence.owner": record.owner, "ringfence.sandbox": record.id}
        )
        return entry.instance
