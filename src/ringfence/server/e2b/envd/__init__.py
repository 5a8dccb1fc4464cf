"""The API of envd, the daemon that E2B runs in a sandbox. Here the server answers it, outside."""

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
