"""The SDK's server, with our tools. A transport says which client a request is from."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from ringfence import __version__
from ringfence.policy.values import quote, suggest
from ringfence.server.mcp.client import Client
from ringfence.server.mcp.settings import Settings
from ringfence.server.mcp.tools import TOOLS, perform


def make_server(
    settings: Settings, client_of: Callable[[ServerRequestContext[Any]], Client]
) -> Server[Any]:
    described = [tool.describe(settings.policy, settings.ask) for tool in TOOLS.values()]

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=described)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name not in TOOLS:
            message = f"unknown tool {quote(params.name)}; {suggest(params.name, TOOLS)}"
            raise MCPError(types.INVALID_PARAMS, message)
        client = client_of(context)
        if params.request_state is None:
            call = client.begin(context, params, partial(perform, client))
        else:
            call = client.resume(params)
        return await call.attend(context)

    return Server(
        "ringfence",
        version=__version__,
        instructions=settings.instructions(),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
