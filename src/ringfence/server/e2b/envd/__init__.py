"""The routes that E2B's daemon, envd, serves inside a sandbox. Here they are served outside it."""

from starlette.requests import Request
from starlette.responses import Response

from ringfence.server.e2b import access
from ringfence.server.e2b.envd import files, filesystem, process
from ringfence.server.e2b.routes import Route


async def _health(request: Request) -> Response:
    await access.sandbox_for(request)
    return Response(status_code=204)


ROUTES = [
    Route("GET", "/health", _health, "Ask whether a sandbox is running.", status=204),
    *process.ROUTES,
    *filesystem.ROUTES,
    *files.ROUTES,
]
