"""`ringfence serve`: host sandboxes for E2B's SDKs."""

import logging
import re
from importlib.util import find_spec
from typing import Any

import click

from ringfence.cli.flags import PolicyCommand, audited, check_tls, policy_options, tls_options
from ringfence.cli.messages import say
from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.policy import Policy
from ringfence.policy.kinds import parse_size, parse_time

_NEEDED = ("starlette", "uvicorn", "prometheus_client", "opentelemetry", "python_multipart")


@click.command("serve", cls=PolicyCommand, context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen.")
@click.option("--port", type=click.IntRange(0, 65535), default=3000, metavar="N", help="0: any.")
@click.option("--keys", "keys_file", metavar="FILE", help="Lines of NAME KEY [QUOTA=VALUE]...")
@click.option(
    "--template",
    "templates",
    multiple=True,
    metavar="NAME=FILE",
    help="A policy that clients can ask for by name. [repeatable]",
)
@click.option("--name", default="local", metavar="NAME", help="What its sandboxes' ids start with.")
@click.option("--max-upload", type=parse_size, default="1GiB", metavar="SIZE", help="Of one file.")
@click.option(
    "--grace", type=parse_time, default="5s", metavar="TIME", help="For requests to end at a stop."
)
@tls_options
@policy_options
def command(policy: Policy, templates: tuple[str, ...], **options: Any) -> None:
    """Host sandboxes for the e2b and e2b-code-interpreter SDKs.

    Clients set E2B_API_URL and E2B_SANDBOX_URL to the server's address, and E2B_API_KEY to a key:
    $RINGFENCE_API_KEY, one from --keys, or else the one that is made and shown at the first start.

    The policy's flags shape the SDKs' default templates. Unless they say otherwise, a sandbox has
    1GiB of memory, 512MiB of disk, 256 processes, no limits per run, and no network.

    \b
    Examples:
      ringfence serve --port 3000
      ringfence serve --allow-hosts example.com --keys keys.txt --template big=big.toml
    """
    if not re.fullmatch("[a-z0-9]{1,20}", options["name"]):
        raise click.UsageError("--name takes up to 20 small letters and digits")
    check_tls(options)
    if not all(map(find_spec, _NEEDED)):
        raise Unavailable(f"serve needs more packages; run: {install_command('server')}")
    from ringfence.server.e2b import app
    from ringfence.server.e2b.templates import BUILT_IN

    policy = audited(policy)
    policies = dict.fromkeys(BUILT_IN, policy) | dict(_template(t, policy) for t in templates)
    logging.basicConfig(format="ringfence: %(message)s")
    app.serve(app.Settings(policies=policies, **options), say)


def _template(text: str, usual: Policy) -> tuple[str, Policy]:
    """Load a --template. It takes nothing from the flags but the audit log, if it names none."""
    if not (parts := re.fullmatch(r"(\w[\w.-]{0,63})=(.+)", text)):
        raise click.UsageError("write --template like big=big.toml")
    policy = Policy.load(parts[2])
    return parts[1], policy if "audit" in policy.named else policy.replace(audit=usual.audit)
