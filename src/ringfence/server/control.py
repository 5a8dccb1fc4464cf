"""The control routes: each checks the key, reads its request, and asks the fleet."""

from __future__ import annotations

import asyncio
import hashlib
import math
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from typing import NoReturn
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ringfence.policy import Policy, format_size
from ringfence.policy.values import quote
from ringfence.server import queries, shapes, views
from ringfence.server.access import fleet_of, key_for
from ringfence.server.accounts import Entry
from ringfence.server.bodies import read_json
from ringfence.server.errors import HttpError, refuse_fields, unsupported
from ringfence.server.fleet import Fleet
from ringfence.server.keys import Key
from ringfence.server.routes import Route, answer
from ringfence.server.store import Record

MAX_METADATA = 16 << 10
MAX_VARIABLES = 128 << 10

_FILES_ONLY = 'only files are kept, so leave the mode out or give mode="filesystem"'
_UNSUPPORTED = {
    "mcp": "run the MCP server with a command, or see `ringfence mcp`",
    "iam": "the operator can set `secrets` in a template",
    "volume_mounts": "the operator can open folders in a template",
    "auto_pause_memory": _FILES_ONLY,
}


async def create(request: Request) -> Response:
    key, fleet = key_for(request), fleet_of(request)
    asked = await read_json(request, shapes.Create)
    refuse_fields(asked, _UNSUPPORTED)
    idempotency = _idempotency(request, asked)
    if idempotency and (earlier := _made_before(fleet, key, idempotency)):
        async with fleet.holding(key, earlier) as entry:
            return answer(views.connection(fleet, entry), 201)
    snapshot = fleet.accounts[key.name].snapshot(asked.template)
    network = asked.network or shapes.Network()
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
    with fleet.store.borrowed(snapshot.id) if snapshot else nullcontext() as files:
        entry = await fleet.create(key, record, asked.timeout, files)
    return answer(views.connection(fleet, entry), 201)


async def connect(request: Request) -> Response:
    key, fleet = key_for(request), fleet_of(request)
    asked = await read_json(request, shapes.Connect)
    other_size = "create a sandbox of that size from a snapshot"
    refuse_fields(asked, {"memory": _FILES_ONLY, "memory_mb": other_size, "cpu_count": other_size})
    async with _held(request) as entry:
        if is_paused := not entry.hosted:
            await fleet.resume(key, entry, asked.timeout)
        else:
            fleet.keep_alive(key, entry, asked.timeout)
        entry.record.auto_pause |= bool(asked.auto_pause)
        return answer(views.connection(fleet, entry), 201 if is_paused else 200)


async def resume(request: Request) -> Response:
    """Older SDKs take 409 for "running already", and accept no other success than 201."""
    if _found(request).hosted:
        raise HttpError(409, "the sandbox is running already")
    return await connect(request)


async def info(request: Request) -> Response:
    return answer(views.info(fleet_of(request), _found(request)))


async def list_sandboxes(request: Request) -> Response:
    key, fleet, query = key_for(request), fleet_of(request), request.query_params
    states = {state for given in query.getlist("state") for state in given.split(",")}
    if not states <= {"running", "paused"}:
        raise HttpError(400, "state: give running, paused, or both")
    states = states or {"running", *["paused"] * request.url.path.startswith("/v2")}
    # The SDKs quote each name and value once more than a query needs.
    pairs = parse_qsl(query.get("metadata", ""), keep_blank_values=True)
    wanted = {unquote(name): unquote(text) for name, text in pairs}
    after = queries.value(
        request, "startedAfter", lambda text: datetime.fromisoformat(text).timestamp()
    )
    entries = {
        entry.record.id: entry
        for entry in fleet.accounts[key.name].sandboxes.values()
        if entry.record.started > (after or 0)
        and ("running" if entry.hosted else "paused") in states
        and wanted.items() <= entry.record.metadata.items()
        and query.get("template") in (None, entry.record.template)
    }
    records = (entry.record for entry in entries.values())
    return queries.page(request, records, lambda record: views.info(fleet, entries[record.id]))


async def metrics(request: Request) -> Response:
    entry = _found(request)
    start = queries.value(request, "start", int) or 0
    end = queries.value(request, "end", int) or math.inf
    if entry.hosted:
        entry.hosted.sample()
    measured = views.metrics(fleet_of(request), entry)
    return answer([each for each in measured if start <= each.timestamp_unix <= end])


async def kill(request: Request) -> Response:
    fleet_of(request).cut_short(_found(request))
    async with _held(request) as entry:
        await fleet_of(request).kill(entry)
    return Response(status_code=204)


async def set_timeout(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, shapes.Timeout)
    async with _held(request) as entry:
        fleet_of(request).set_timeout(key, entry, asked.timeout)
    return Response(status_code=204)


async def set_retention(request: Request) -> Response:
    key_for(request)
    asked = await read_json(request, shapes.Retention)
    async with _held(request) as entry:
        entry.record.retention = asked.paused_retention_seconds
        if not entry.hosted:
            await asyncio.to_thread(fleet_of(request).store.write, entry.record)
    return Response(status_code=204)


async def set_network(request: Request) -> Response:
    key_for(request)
    asked = await read_json(request, shapes.Network)
    async with _held(request) as entry:
        await fleet_of(request).set_network(entry, asked)
    return Response(status_code=204)


async def pause(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, shapes.Pause)
    refuse_fields(asked, {"memory": _FILES_ONLY})
    async with _held(request) as entry:
        await fleet_of(request).pause(key, entry)
    return Response(status_code=204)


async def fork(request: Request) -> Response:
    key, fleet = key_for(request), fleet_of(request)
    asked = await read_json(request, shapes.Fork)
    async with _held(request) as entry:
        outcomes = await fleet.fork(key, entry, asked.count, asked.timeout)
    return answer([views.forked(fleet, outcome) for outcome in outcomes], 201)


async def take_snapshot(request: Request) -> Response:
    key, asked = key_for(request), await read_json(request, shapes.TakeSnapshot)
    refuse_fields(asked, {"memory": _FILES_ONLY})
    async with _held(request) as entry:
        return answer(views.snapshot(await fleet_of(request).snapshot(key, entry, asked.name)), 201)


async def list_snapshots(request: Request) -> Response:
    query = request.query_params
    records = (
        record
        for record in fleet_of(request).accounts[key_for(request).name].snapshots()
        if query.get("sandboxID") in (None, record.source)
        and query.get("name") in (None, record.name, record.id)
    )
    return queries.page(request, records, views.snapshot)


async def delete_snapshot(request: Request) -> Response:
    key, fleet, name = key_for(request), fleet_of(request), request.path_params["id"]
    if name in fleet.templates:
        raise HttpError(403, "only the operator can remove a template")
    if not (record := fleet.accounts[key.name].snapshot(name)):
        raise HttpError(404, f"the snapshot {quote(name)} was not found")
    fleet.delete_snapshot(record)
    return Response(status_code=204)


async def refuse_route(request: Request) -> NoReturn:
    """For all that has no route. The SDKs would take a 404 for a sandbox that has ended."""
    hint = "/openapi.json lists what it does"
    if "template" in request.url.path:
        hint = "a template is a policy that the operator names with --template"
    raise unsupported(f"{request.method[:20]} {quote(request.url.path)}", hint)


def _found(request: Request) -> Entry:
    return fleet_of(request).find(key_for(request), request.path_params["id"])


def _held(request: Request) -> AbstractAsyncContextManager[Entry]:
    return fleet_of(request).holding(key_for(request), request.path_params["id"])


def _within(what: str, pairs: dict[str, str], limit: int) -> dict[str, str]:
    if len(msgspec.json.encode(pairs)) > limit:
        raise HttpError(400, f"{what}: it is over {format_size(limit)}; put the rest in a file")
    return pairs


def _idempotency(request: Request, asked: shapes.Create) -> tuple[str, str] | None:
    if not (given := request.headers.get("idempotency-key")):
        return None
    return given, hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()


def _made_before(fleet: Fleet, key: Key, idempotency: tuple[str, str]) -> str | None:
    for sandbox_id, entry in fleet.accounts[key.name].sandboxes.items():
        if (earlier := entry.record.idempotency) and earlier[0] == idempotency[0]:
            if earlier != idempotency:
                raise HttpError(409, "that idempotency key was used for another request")
            return sandbox_id
    return None


_ONE = "/sandboxes/{id}"
_FILTERS = ("metadata", "state", "startedAfter", "template", *queries.PAGED)
_CONNECT = "Connect to a sandbox; 201 if that resumed it"
_OLD_AND_NEW = [
    Route("POST", "/sandboxes", create, "Create a sandbox", shapes.Create, shapes.Connection, 201),
    Route("GET", "/sandboxes", list_sandboxes, "List", None, list[shapes.Info], query=_FILTERS),
    Route("POST", f"{_ONE}/connect", connect, _CONNECT, shapes.Connect, shapes.Connection),
]
_ALL = [
    *_OLD_AND_NEW,
    *(route._replace(path=f"/v2{route.path}") for route in _OLD_AND_NEW),
    Route("GET", _ONE, info, "Describe a sandbox", None, shapes.Info),
    Route("DELETE", _ONE, kill, "Kill a sandbox, running or paused", status=204),
    Route(
        "GET",
        f"{_ONE}/metrics",
        metrics,
        "A sandbox's recent use of CPU, memory and disk",
        answer=list[shapes.Metric],
        query=("start", "end"),
    ),
    Route("POST", f"{_ONE}/timeout", set_timeout, "Set its end", shapes.Timeout, status=204),
    Route("PUT", f"{_ONE}/network", set_network, "Replace its rules", shapes.Network, status=204),
    Route("POST", f"{_ONE}/pause", pause, "Store its files and stop it", shapes.Pause, status=204),
    Route("POST", f"{_ONE}/resume", resume, "Resume it", shapes.Connect, shapes.Connection, 201),
    Route(
        "PUT",
        f"{_ONE}/paused-retention",
        set_retention,
        "Set how long it is kept while paused",
        shapes.Retention,
        status=204,
    ),
    Route("POST", f"{_ONE}/fork", fork, "Copy it", shapes.Fork, list[shapes.Forked], 201),
    Route(
        "POST",
        f"{_ONE}/snapshots",
        take_snapshot,
        "Store its files, for new sandboxes to start from",
        shapes.TakeSnapshot,
        shapes.Snapshot,
        201,
    ),
    Route(
        "GET",
        "/snapshots",
        list_snapshots,
        "List snapshots",
        answer=list[shapes.Snapshot],
        query=("sandboxID", "name", *queries.PAGED),
    ),
    Route("DELETE", "/templates/{id:path}", delete_snapshot, "Delete a snapshot", status=204),
]
ROUTES = [route._replace(auth="key") for route in _ALL]
