"""The flags for HTTPS, which `serve` and `mcp` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import click

_FLAGS = {
    "--tls-cert": "Serve HTTPS with this certificate chain, in PEM.",
    "--tls-key": "Its key, unless that is in the same file.",
    "--tls-client-ca": "Require client certificates from this CA.",
}
_FILE = click.Path(exists=True, dir_okay=False)


def options(callback: Callable[..., Any]) -> Callable[..., Any]:
    for flag, text in reversed(_FLAGS.items()):
        callback = click.option(flag, type=_FILE, help=text)(callback)
    return callback


def check(given: Mapping[str, object]) -> None:
    if (given["tls_key"] or given["tls_client_ca"]) and not given["tls_cert"]:
        raise click.UsageError("--tls-key and --tls-client-ca need --tls-cert")
