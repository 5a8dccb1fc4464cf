"""The application."""

import secrets
from importlib import import_module
from importlib.util import find_spec

from starlette import routing
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response

from ringfence.errors import RingfenceError
from ringfence.sandbox.lasting import AsyncSandbox
from ringfence.server import access, bodies
from ringfence.server.errors import HttpError, as_http
from ringfence.server.hosted import Hosted
from ringfence.server.routes import Route


def _told(hosted, status):
    token = hosted.access_token
    names = {"sandboxID": hosted.id, "templateID": "base", "clientID": "", "envdVersion": "0.6.4"}
    return JSONResponse(names | {"envdAccessToken": token, "trafficAccessToken": token}, status)


async def create(request):
    access.key_for(request)
    fleet, body = access.fleet_of(request), await bodies.read_json(request, dict)
    box = await AsyncSandbox.open(fleet.policy)
    fleet.running[box.id] = Hosted(box.id, box, body.get("envVars") or {}, secrets.token_hex(16))
    return _told(fleet.running[box.id], 201)


def _find(request):
    access.key_for(request)
    if hosted := access.fleet_of(request).running.get(request.path_params["id"]):
        return hosted
    raise HttpError(404, "the sandbox was not found")


async def connect(request):
    return _told(_find(request), 200)


async def kill(request):
    await access.fleet_of(request).running.pop(_find(request).id).end()
    return Response(status_code=204)


async def _refuse(request, error):
    error = error if isinstance(error, HttpError) else as_http(error)
    body = {"code": error.status, "message": error.message}
    return JSONResponse(body, error.status, error.headers)


def build(fleet):
    routes = [
        Route("POST", "/v2/sandboxes", create, ""),
        Route("POST", "/v2/sandboxes/{id}/connect", connect, ""),
        Route("DELETE", "/sandboxes/{id}", kill, ""),
    ]
    for name in ("ringfence.server.envd", "ringfence.server.contexts"):
        routes += getattr(import_module(name), "ROUTES", []) if find_spec(name) else []
    app = Starlette(
        routes=[routing.Route(r.path, r.handler, methods=[r.method]) for r in routes],
        exception_handlers={HttpError: _refuse, RingfenceError: _refuse},
    )
    app.state.fleet = fleet
    return app
