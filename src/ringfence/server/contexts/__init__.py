"""The routes of E2B's code interpreter: cells, and the contexts that they run in."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ringfence.errors import PolicyError
from ringfence.sandbox import job_specs
from ringfence.server import access, bodies
from ringfence.server.contexts import execution
from ringfence.server.contexts.roster import Entry, Roster
from ringfence.server.envd import refusals
from ringfence.server.envd.places import Places
from ringfence.server.envd.streaming import Streamed
from ringfence.server.errors import HttpError, unsupported
from ringfence.server.hosted import Hosted
from ringfence.server.routes import Route

MAX_CODE = 4 << 20
_LINES = "application/x-ndjson"


class CodeToRun(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(msgspec.Struct):
    language: str | None = None
    cwd: str | None = None


class CodeContext(msgspec.Struct):
    id: str
    language: str
    cwd: str


async def execute(request: Request) -> Response:
    stream = _execution(request, await access.sandbox_for(request))
    return await Streamed(stream, {"content-type": _LINES}).begun()


async def _execution(request: Request, hosted: Hosted) -> AsyncGenerator[bytes, None]:
    roster = hosted.attached(Roster)
    with roster.cells.hold():
        body = await bodies.read_json(request, CodeToRun, MAX_CODE)
        if body.context_id and body.language:
            raise HttpError(400, "give `context_id` or `language`, but not both")
        if body.context_id:
            entry = roster.find(body.context_id)
        else:
            entry = roster.default(_language(body.language))
        yield b""  # Until here, a refusal has a status of its own.
        async with aclosing(execution.lines(entry, body.code, body.env_vars or {})) as lines:
            async for line in lines:
                yield line


async def create(request: Request) -> Response:
    hosted = await access.sandbox_for(request)
    body = await bodies.read_json(request, NewContext)
    language, cwd = _language(body.language), hosted.box.cwd
    if body.cwd:
        places = Places(hosted)
        cwd = places.resolve(body.cwd)
        with refusals.translated(hosted):
            try:
                async with places.turn():
                    await hosted.box.files.mkdir(cwd)
            except OSError as error:
                problem = f"{cwd[:200]!r} can't be used ({error.strerror}); name a folder"
                raise HttpError(400, f"cwd: {problem}") from None
    return JSONResponse(_described(hosted.attached(Roster).create(language, cwd)))


async def list_all(request: Request) -> Response:
    roster = await _roster(request)
    roster.default("python")
    return JSONResponse([_described(entry) for entry in roster.entries.values()])


async def restart(request: Request) -> Response:
    await (await _roster(request)).find(request.path_params["id"]).restart()
    return Response(status_code=204)


async def remove(request: Request) -> Response:
    await (await _roster(request)).remove(request.path_params["id"])
    return Response(status_code=204)


async def _roster(request: Request) -> Roster:
    return (await access.sandbox_for(request)).attached(Roster)


def _language(name: str | None) -> str:
    try:
        return job_specs.language_named(name or "python")
    except PolicyError:
        choices = f"use one of {', '.join(job_specs.LANGUAGES)}, or start its runtime as a command"
        raise unsupported(f"cells in {name!r:.80}", choices) from None


def _described(entry: Entry) -> dict[str, str]:
    return {name: getattr(entry, name) for name in CodeContext.__struct_fields__}


ROUTES = [
    Route("POST", "/execute", execute, "Run a cell, and stream its events", CodeToRun, _LINES),
    Route("POST", "/contexts", create, "Create a code context", NewContext, CodeContext),
    Route("GET", "/contexts", list_all, "List the code contexts", answer=list[CodeContext]),
    Route("POST", "/contexts/{id}/restart", restart, "Drop a context's state", status=204),
    Route("DELETE", "/contexts/{id}", remove, "End a context and all that it started", status=204),
]
