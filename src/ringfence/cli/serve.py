"""`ringfence serve`: host sandboxes for E2B's SDKs."""

import socket

import click

from ringfence.cli.flags import PolicyCommand, policy_options
from ringfence.cli.messages import say


@click.command("serve", cls=PolicyCommand)
@click.option("--port", type=int, default=3000)
@policy_options
def command(policy, port):
    """Host sandboxes for E2B's SDKs."""
    import uvicorn

    from ringfence.server import app, fleet, keys

    usual = {"timeout": None, "cpu_time": None, "memory": "1GiB", "disk": "512MiB"}
    policy = policy.replace(**{k: v for k, v in usual.items() if k not in policy.named})
    built = app.build(fleet.Fleet(keys.load(None, say), policy))
    listener = socket.create_server(("127.0.0.1", port))
    say(f"listening on http://127.0.0.1:{listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(built, log_level="warning")).run([listener])
