"""E2B's control API: the routes that create, list, pause, fork, snapshot and kill sandboxes.

Each route checks the API key, parses the request, and calls the `Registry`.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from typing import NoReturn, TypeVar
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ringfence.policy import Policy, format_size
from ringfence.policy.kinds import quote
from ringfence.server.e2b import schemas, views
from ringfence.server.e2b.access import key_for, registry_of
from ringfence.server.e2b.registry import RegisteredSandbox, Registry
from ringfence.server.e2b.routes import Route, answer
from ringfence.server.e2b.store import Record
from ringfence.server.http import HttpError, read_json, refuse_fields, unsupported
from ringfence.server.keys import Key

MAX_METADATA = 16 << 10
MAX_VARIABLES = 128 << 10
MAX_PAGE = 100

T = TypeVar("T")

_FILES_ONLY = 'only files are kept, so leave the mode out or give mode="filesystem"'
_UNSUPPORTED = {
    "mcp": "run the MCP server with a command, or see `ringfence mcp`",
    "iam": "the operator can set `secrets` in a template",
    "volume_mounts": "the operator can open folders in a template",
    "auto_pause_memory": _FILES_ONLY,
}


async def create(request: Request) -> Response:
    key, registry = key_for(request), registry_of(request)
    asked = await read_json(request, schemas.Create)
    refuse_fields(asked, _UNSUPPORTED)
    idempotency = _idempotency(request, asked)
    if idempotency and (earlier := _made_before(registry, key, idempotency)):
        async with registry.holding(key, earlier) as entry:
            return answer(views.connection(registry, entry), 201)
    snapshot = registry.accounts[key.name].snapshot(asked.template)
    network = asked.network or schemas.Network()
    if asked.allow_internet_access is False:
        network.allow_internet_access = False
    env = dict(Policy(env=asked.env_vars).env) if asked.env_vars else {}
    record = Record(
        owner=key.name,
        template=snapshot.template if snapshot else asked.template,
        env=_within("envs", (snapshot.env if snapshot else {}) | env, MAX_VARIABLES),
        metadata=_within("metadata", asked.metadata or {}, MAX_METADATA),
        network=network,
        memory_mb=asked.memory_mb,
        cpu_count=asked.cpu_count,
        auto_pause=asked.auto_pause,
        auto_resume=bool(asked.auto_resume and asked.auto_resume.enabled),
        retention=asked.paused_retention_seconds,
        idempotency=idempotency,
    )
    with registry.store.borrowed(snapshot.id) if snapshot else nullcontext() as files:
        entry = await registry.create(key, record, asked.timeout, files)
    return answer(views.connection(registry, entry), 201)


async def connect(request: Request) -> Response:
    key, registry = key_for(request), registry_of(request)
    asked = await read_json(request, schemas.Connect)
    other_size = "create a sandbox of that size from a snapshot"
    refuse_fields(asked, {"memory": _FILES_ONLY, "memory_mb": other_size, "cpu_count": other_size})
    async with _held(request) as entry:
        if is_paused := not entry.instance:
            await registry.resume(key, entry, asked.timeout)
        else:
            registry.keep_alive(key, entry, asked.timeout)
        entry.record.auto_pause |= bool(asked.auto_pause)
        return answer(views.connection(registry, entry), 201 if is_paused else 200)


async def resume(request: Request) -> Response:
    """Older SDKs take 409 for "running already", and accept no other success than 201."""
    if _found(request).instance:
        raise HttpError(409, "the sandbox is running already")
    return await connect(request)


async def info(request: Request) -> Response:
    return answer(views.info(registry_of(request), _found(request)))


async def list_sandboxes(request: Request) -> Response:
    key, registry, query = key_for(request), registry_of(request), request.query_params
    states = {state for given in query.getlist("state") for state in given.split(",")}
    if not states <= {"running", "paused"}:
        raise HttpError(400, "state: give running, paused, or both")
    states = states or {"running", *["paused"] * request.url.path.startswith("/v2")}
    # The SDKs quote each name and value once more than a query needs.
    pairs = parse_qsl(query.get("metadata", ""), keep_blank_values=True)
    wanted = {unquote(name): unquote(text) for name, text in pairs}
    after = _query_value(
        request, "startedAfter", lambda text: datetime.fromisoformat(text).timestamp()
    )
    entries = {
        entry.record.id: entry
        for entry in registry.accounts[key.name].sandboxes.values()
        if entry.record.started > (after or 0)
        and ("running" if entry.instance else "paused") in states
        and wanted.items() <= entry.record.metadata.items()
        and query.get("template") in (None, entry.record.template)
    }
    records = (entry.record for entry in entries.values())
    return _page(request, records, lambda record: views.info(registry, entries[record.id]))


async def metrics(request: Request) -> Response:
    entry = _found(request)
    start = _query_value(request, "start", int) or 0
    end = _query_value(request, "end", int) or math.inf
    if entry.instance:
        entry.instance.sample()
    measured = views.metrics(registry_of(request), entry)
    return answer([each for each in measured if start <= each.timestamp_unix <= end])


async def kill(request: Request) -> Response:
    registry_of(request).cut_short(_found(request))
    async with _held(request) as entry:
        await registry_of(request).kill(entry)
    return Response(status_code=204)


async def set_timeout(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, schemas.Timeout)
    async with _held(request) as entry:
        registry_of(request).set_timeout(key, entry, asked.timeout)
    return Response(status_code=204)


async def set_retention(request: Request) -> Response:
    key_for(request)
    asked = await read_json(request, schemas.Retention)
    async with _held(request) as entry:
        entry.record.retention = asked.paused_retention_seconds
        if not entry.instance:
            await asyncio.to_thread(registry_of(request).store.write, entry.record)
    return Response(status_code=204)


async def set_network(request: Request) -> Response:
    key_for(request)
    asked = await read_json(request, schemas.Network)
    async with _held(request) as entry:
        await registry_of(request).set_network(entry, asked)
    return Response(status_code=204)


async def pause(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, schemas.Pause)
    refuse_fields(asked, {"memory": _FILES_ONLY})
    async with _held(request) as entry:
        await registry_of(request).pause(key, entry)
    return Response(status_code=204)


async def fork(request: Request) -> Response:
    key, registry = key_for(request), registry_of(request)
    asked = await read_json(request, schemas.Fork)
    async with _held(request) as entry:
        outcomes = await registry.fork(key, entry, asked.count, asked.timeout)
    return answer([views.forked(registry, outcome) for outcome in outcomes], 201)


async def take_snapshot(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, schemas.TakeSnapshot)
    refuse_fields(asked, {"memory": _FILES_ONLY})
    async with _held(request) as entry:
        return answer(
            views.snapshot(await registry_of(request).snapshot(key, entry, asked.name)), 201
        )


async def list_snapshots(request: Request) -> Response:
    query = request.query_params
    records = (
        record
        for record in registry_of(request).accounts[key_for(request).name].snapshots()
        if query.get("sandboxID") in (None, record.source)
        and query.get("name") in (None, record.name, record.id)
    )
    return _page(request, records, views.snapshot)


async def delete_snapshot(request: Request) -> Response:
    key, registry, name = key_for(request), registry_of(request), request.path_params["id"]
    if name in registry.templates:
        raise HttpError(403, "only the operator can remove a template")
    if not (record := registry.accounts[key.name].snapshot(name)):
        raise HttpError(404, f"the snapshot {quote(name)} was not found")
    registry.delete_snapshot(record)
    return Response(status_code=204)


async def refuse_route(request: Request) -> NoReturn:
    """Answer an unknown route with 501. The SDKs would read a 404 as a sandbox that has ended."""
    hint = "/openapi.json lists what it does"
    if "template" in request.url.path:
        hint = "a template is a policy that the operator names with --template"
    raise unsupported(f"{request.method[:20]} {quote(request.url.path)}", hint)


def _found(request: Request) -> RegisteredSandbox:
    return registry_of(request).find(key_for(request), request.path_params["id"])


def _held(request: Request) -> AbstractAsyncContextManager[RegisteredSandbox]:
    return registry_of(request).holding(key_for(request), request.path_params["id"])


def _within(what: str, pairs: dict[str, str], limit: int) -> dict[str, str]:
    if len(msgspec.json.encode(pairs)) > limit:
        raise HttpError(400, f"{what}: it is over {format_size(limit)}; put the rest in a file")
    return pairs


def _idempotency(request: Request, asked: schemas.Create) -> tuple[str, str] | None:
    if not (given := request.headers.get("idempotency-key")):
        return None
    return given, hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()


def _made_before(registry: Registry, key: Key, idempotency: tuple[str, str]) -> str | None:
    for sandbox_id, entry in registry.accounts[key.name].sandboxes.items():
        if (earlier := entry.record.idempotency) and earlier[0] == idempotency[0]:
            if earlier != idempotency:
                raise HttpError(409, "that idempotency key was used for another request")
            return sandbox_id
    return None


def _query_value(request: Request, name: str, parse: Callable[[str], T]) -> T | None:
    if (text := request.query_params.get(name)) is None:
        return None
    try:
        return parse(text)
    except (ValueError, OverflowError):
        raise HttpError(400, f"{name}: {quote(text)} is not a valid value") from None


def _page(
    request: Request, records: Iterable[Record], show: Callable[[Record], object]
) -> Response:
    """One page of a list. The token is a sort key, so paging is stable as items come and go."""
    limit, order = _query_value(request, "limit", int), request.query_params.get("order", "desc")
    if order not in ("asc", "desc") or (limit is not None and limit < 1):
        raise HttpError(400, "give a limit of 1 or more, and the order asc or desc")
    limit, sign = min(limit or MAX_PAGE, MAX_PAGE), 1 if order == "asc" else -1
    positions = {(sign * record.created, record.id): record for record in records}
    last = _query_value(request, "nextToken", _position)
    rest = sorted(position for position in positions if last is None or position > last)
    response = answer([show(positions[position]) for position in rest[:limit]])
    if len(rest) > limit:
        response.headers["X-Next-Token"] = "{!r}_{}".format(*rest[limit - 1])
    return response


def _position(token: str) -> tuple[float, str]:
    when, record_id = token.split("_")
    return float(when), record_id


_ONE = "/sandboxes/{id}"
_PAGED = ("order", "limit", "nextToken")
_FILTERS = ("metadata", "state", "startedAfter", "template", *_PAGED)
_CONNECT = "Connect to a sandbox; 201 if that resumed it"
_OLD_AND_NEW = [
    Route(
        "POST", "/sandboxes", create, "Create a sandbox", schemas.Create, schemas.Connection, 201
    ),
    Route("GET", "/sandboxes", list_sandboxes, "List", None, list[schemas.Info], query=_FILTERS),
    Route("POST", f"{_ONE}/connect", connect, _CONNECT, schemas.Connect, schemas.Connection),
]
_ALL = [
    *_OLD_AND_NEW,
    *(route._replace(path=f"/v2{route.path}") for route in _OLD_AND_NEW),
    Route("GET", _ONE, info, "Describe a sandbox", None, schemas.Info),
    Route("DELETE", _ONE, kill, "Kill a sandbox, running or paused", status=204),
    Route(
        "GET",
        f"{_ONE}/metrics",
        metrics,
        "A sandbox's recent use of CPU, memory and disk",
        answer=list[schemas.Metric],
        query=("start", "end"),
    ),
    Route("POST", f"{_ONE}/timeout", set_timeout, "Set its end", schemas.Timeout, status=204),
    Route("PUT", f"{_ONE}/network", set_network, "Replace its rules", schemas.Network, status=204),
    Route("POST", f"{_ONE}/pause", pause, "Store its files and stop it", schemas.Pause, status=204),
    Route("POST", f"{_ONE}/resume", resume, "Resume it", schemas.Connect, schemas.Connection, 201),
    Route(
        "PUT",
        f"{_ONE}/paused-retention",
        set_retention,
        "Set how long it is kept while paused",
        schemas.Retention,
        status=204,
    ),
    Route("POST", f"{_ONE}/fork", fork, "Copy it", schemas.Fork, list[schemas.Forked], 201),
    Route(
        "POST",
        f"{_ONE}/snapshots",
        take_snapshot,
        "Store its files, for new sandboxes to start from",
        schemas.TakeSnapshot,
        schemas.Snapshot,
        201,
    ),
    Route(
        "GET",
        "/snapshots",
        list_snapshots,
        "List snapshots",
        answer=list[schemas.Snapshot],
        query=("sandboxID", "name", *_PAGED),
    ),
    Route("DELETE", "/templates/{id:path}", delete_snapshot, "Delete a snapshot", status=204),
]
ROUTES = [route._replace(auth="key") for route in _ALL]
