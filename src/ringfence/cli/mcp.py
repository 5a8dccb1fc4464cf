"""`ringfence mcp`: offer sandboxes to a model's client."""

from importlib.util import find_spec
from typing import Any

import click
from click.core import ParameterSource

from ringfence.cli.flags import (
    PolicyCommand,
    audited,
    check_tls,
    in_current_folder,
    policy_options,
    tls_options,
)
from ringfence.cli.messages import say
from ringfence.errors import PolicyError, Unavailable
from ringfence.extras import install_command
from ringfence.policy import Policy
from ringfence.policy.kinds import parse_time

# Over HTTP, clients take events of 1 MiB at most.
_PICTURES_ON_STDIO, _PICTURES_OVER_HTTP = 3 << 20, 512 << 10


def _duration(text: str) -> float:
    if not (seconds := parse_time(text)):
        raise PolicyError('it must be more than 0; write it like "30m"')
    return seconds


@click.command("mcp", cls=PolicyCommand)
@click.option(
    "--ask/--no-ask",
    default=True,
    help="Ask the client's user about unlisted hosts, refused commands and commits; "
    "with --no-ask they are refused. [default: ask]",
)
@click.option(
    "--reply-size",
    type=click.IntRange(200, 100_000),
    default=20_000,
    metavar="CHARACTERS",
    show_default=True,
    help="Longer text keeps its start and end.",
)
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="Serve HTTP, not stdio; 0 picks one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--keys", "keys_file", metavar="FILE", help="The keys, as for `ringfence serve`.")
@tls_options
@click.option(
    "--server-name", multiple=True, metavar="NAME", help="Another Host to answer to. [repeatable]"
)
@click.option("--origin", multiple=True, metavar="URL", help="An Origin to accept. [repeatable]")
@click.option(
    "--max-clients",
    type=click.IntRange(1),
    default=16,
    metavar="N",
    show_default=True,
    help="For each key.",
)
@click.option(
    "--idle",
    type=_duration,
    default="30m",
    metavar="TIME",
    show_default=True,
    help="End the sandbox of a client that is away for this long.",
)
@policy_options
def command(policy: Policy, ask: bool, reply_size: int, **http_flags: Any) -> None:
    """Offer sandboxes to a model's client, over the Model Context Protocol.

    Each client gets a sandbox with this policy, which no tool changes. The current folder is the
    workspace. Changes reach it only by a commit that you approve; the rest are kept for
    `ringfence diff` and `ringfence commit`.

    It speaks on stdin and stdout, or with --port over HTTP, where clients need a key.

    \b
    Examples:
      ringfence mcp --workspace ~/project
      ringfence mcp --allow-hosts example.com --memory 1GiB
      ringfence mcp --port 8000 --workspace none --no-ask
    """
    if not (over_http := http_flags["port"] is not None):
        _refuse_flags(http_flags)
    check_tls(http_flags)
    if not (find_spec("mcp") and find_spec("mcp_types")):  # Only version 2 has the second.
        raise Unavailable(f"this needs version 2 of the MCP SDK; run: {install_command('mcp')}")
    import asyncio

    from ringfence.backends import selection
    from ringfence.sandbox.egress import secret_values
    from ringfence.server.mcp import http, stdio
    from ringfence.server.mcp.settings import Settings

    policy = audited(in_current_folder(policy))
    # Fail now. Sandboxes are made on demand, when only the model would see the error.
    selection.choose(policy)
    secret_values(policy)

    pictures = _PICTURES_OVER_HTTP if over_http else _PICTURES_ON_STDIO
    settings = Settings(policy, ask, reply_size, pictures, say)
    if over_http:
        asyncio.run(http.serve(settings, http.Options(**http_flags)))
    else:
        asyncio.run(stdio.serve(settings))


def _refuse_flags(http_flags: dict[str, Any]) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if flag.name in http_flags and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{flag.opts[0]} is for HTTP; add --port")
