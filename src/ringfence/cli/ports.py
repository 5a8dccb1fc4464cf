"""`--expose`: ports inside, on the host's loopback."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import click

from ringfence.cli.messages import say

if TYPE_CHECKING:
    from ringfence.sandbox.sync import Sandbox

Port: TypeAlias = tuple[int, int | None]
"""A port inside, and the host's port for it if one was chosen."""


def _parse(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[Port]:
    ports = []
    for text in dict.fromkeys(given):
        found = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", text)
        if not found or not all(0 < int(port) < 2**16 for port in found.groups() if port):
            raise click.BadParameter(
                f"{text!r} is not a port from 1 to 65535; write it like 8000, or like 8000:9000 "
                "to use the host's port 9000"
            )
        ports.append((int(found[1]), int(found[2]) if found[2] else None))
    return ports


expose_option = click.option(
    "--expose",
    metavar="PORT[:HOST_PORT]",
    multiple=True,
    callback=_parse,
    help="Make a port inside reachable on the host's loopback. [repeatable]",
)


def expose_all(box: Sandbox, ports: Iterable[Port]) -> None:
    for port, host_port in ports:
        host, host_port = box.expose(port, host_port)
        say(f"port {port} is at {host}:{host_port}")
