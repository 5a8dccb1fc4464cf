"""`ringfence run`: one command in a fresh sandbox."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

import click

from ringfence.cli.flags import PolicyCommand, in_current_folder, policy_options
from ringfence.cli.messages import print_json, say
from ringfence.cli.relay import connected, stream_output
from ringfence.cli.status import NOT_FOUND, exit_status
from ringfence.policy import Policy, run_limits
from ringfence.policy.fields import FIELDS

if TYPE_CHECKING:
    from ringfence.events import Event
    from ringfence.result import Result


# Flags end at the program's name, so that its own are never taken for ours.
@click.command("run", cls=PolicyCommand, context_settings={"allow_interspersed_args": False})
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON; don't stream.")
@policy_options
@click.argument("argv", nargs=-1, metavar="-- COMMAND [ARGS]...")
def command(policy: Policy, argv: tuple[str, ...], as_json: bool) -> int:
    """Run a command in a fresh sandbox, with no network.

    The current folder is the workspace. Changes to it are dropped when the command ends, unless
    you pass --workspace-mode write. The command's streams are pipes, not a terminal. Give "none"
    to lift a limit.

    The exit status is the command's, or 124 for a timeout, 125 for ringfence's own errors, 126 or
    127 if the command can't be started, and 128+N for a signal or another limit.

    \b
    Examples:
      ringfence run -- python3 script.py
      ringfence run --memory 1GiB --timeout 5m --read ~/data -- ./analyse
      ringfence run --preset dev -- make test
      ringfence run --workspace none --json -- sh -c 'ls / | wc -l'
    """
    if not argv:
        raise click.UsageError("name a command to run, as in: ringfence run -- ls -l")
    policy = in_current_folder(policy)
    # Imported late, so that --help and a bad policy answer at once.
    from ringfence.sandbox.blocking import Sandbox

    limits = run_limits(policy, {})._asdict()
    if limits["output"] is None and not as_json:
        del limits["output"]  # Or the result would keep all that is streamed.
    with (
        Sandbox(policy, on_event=_warn) as box,
        connected(lambda: box.spawn(list(argv), **limits)) as process,
    ):
        result = process.wait() if as_json else stream_output(process)
    if as_json:
        print_json(result.to_dict())
    else:
        _explain(result, policy, argv)
    return exit_status(result)


def _warn(event: Event) -> None:
    if event.kind == "limit.warning" and (field := FIELDS.get(event.data["limit"])):
        flag = event.data["limit"].replace("_", "-")
        say(f"warning: nearing the limit --{flag} {field.show(event.data['max'])}")


def _explain(result: Result, policy: Policy, argv: tuple[str, ...]) -> None:
    """Say what the program itself could not."""
    # As in a shell, the user knows why these two came.
    expected = result.reason == "signaled" and result.signal in (signal.SIGINT, signal.SIGPIPE)
    if result.reason != "exited" and not expected:
        say(result.message)
    elif result.truncated and policy.output is not None:  # With no limit, all was streamed.
        say("the middle of the output was left out; --output raises the limit")
    if result.exit_code == NOT_FOUND and len(argv) == 1 and " " in argv[0]:
        say("a shell line needs a shell: ringfence run -- sh -c 'LINE'")
    for denial in result.denials:
        say(f"denied {denial.kind} {denial.target}; to allow it: {denial.fix}")
