"""The routes of E2B's code interpreter: cells, and the contexts that they run in."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ringfence.errors import PolicyError
from ringfence.sandbox import job_specs
from ringfence.server.e2b import access
from ringfence.server.e2b.contexts import cells
from ringfence.server.e2b.contexts.cells import CellContext, Contexts
from ringfence.server.e2b.envd import rpc
from ringfence.server.e2b.envd.file_jobs import FileJobs
from ringfence.server.e2b.instance import Instance
from ringfence.server.e2b.routes import Route, StreamedResponse
from ringfence.server.http import HttpError, read_json, unsupported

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
    return await StreamedResponse(stream, {"content-type": _LINES}).begun()


async def _execution(request: Request, instance: Instance) -> AsyncGenerator[bytes, None]:
    contexts = instance.attached(Contexts)
    with contexts.cells.hold():
        body = await read_json(request, CodeToRun, MAX_CODE)
        if body.context_id and body.language:
            raise HttpError(400, "give `context_id` or `language`, but not both")
        if body.context_id:
            entry = contexts.find(body.context_id)
        else:
            entry = contexts.default(_language(body.language))
        yield b""  # Errors before this point set the HTTP status; later ones are events.
        async with aclosing(cells.lines(entry, body.code, body.env_vars or {})) as lines:
            async for line in lines:
                yield line


async def create(request: Request) -> Response:
    instance = await access.sandbox_for(request)
    body = await read_json(request, NewContext)
    language, cwd = _language(body.language), instance.box.cwd
    if body.cwd:
        jobs = FileJobs(instance)
        cwd = jobs.resolve(body.cwd)
        with rpc.translated(instance):
            try:
                async with jobs.slot():
                    await instance.box.files.mkdir(cwd)
            except OSError as error:
                problem = f"{cwd[:200]!r} can't be used ({error.strerror}); name a folder"
                raise HttpError(400, f"cwd: {problem}") from None
    return JSONResponse(_described(instance.attached(Contexts).create(language, cwd)))


async def list_all(request: Request) -> Response:
    contexts = await _contexts(request)
    contexts.default("python")
    return JSONResponse([_described(entry) for entry in contexts.entries.values()])


async def restart(request: Request) -> Response:
    await (await _contexts(request)).find(request.path_params["id"]).restart()
    return Response(status_code=204)


async def remove(request: Request) -> Response:
    await (await _contexts(request)).remove(request.path_params["id"])
    return Response(status_code=204)


async def _contexts(request: Request) -> Contexts:
    return (await access.sandbox_for(request)).attached(Contexts)


def _language(name: str | None) -> str:
    try:
        return job_specs.language_named(name or "python")
    except PolicyError:
        choices = f"use one of {', '.join(job_specs.LANGUAGES)}, or start its runtime as a command"
        raise unsupported(f"cells in {name!r:.80}", choices) from None


def _described(entry: CellContext) -> dict[str, str]:
    return {name: getattr(entry, name) for name in CodeContext.__struct_fields__}


ROUTES = [
    Route("POST", "/execute", execute, "Run a cell, and stream its events", CodeToRun, _LINES),
    Route("POST", "/contexts", create, "Create a code context", NewContext, CodeContext),
    Route("GET", "/contexts", list_all, "List the code contexts", answer=list[CodeContext]),
    Route("POST", "/contexts/{id}/restart", restart, "Drop a context's state", status=204),
    Route("DELETE", "/contexts/{id}", remove, "End a context and all that it started", status=204),
]
