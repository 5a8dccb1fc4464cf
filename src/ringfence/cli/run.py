"""`ringfence run`: one command in a fresh sandbox."""

import click

from ringfence.cli.flags import PolicyCommand, in_current_folder, policy_options
from ringfence.cli.foreground import (
    Port,
    ask_option,
    commit_option,
    expose_option,
    run_in_foreground,
)
from ringfence.policy import Policy


# Flags end at the program's name, so that its own are never taken for ours.
@click.command("run", cls=PolicyCommand, context_settings={"allow_interspersed_args": False})
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON; don't stream.")
@commit_option
@ask_option
@expose_option
@policy_options
@click.argument("argv", nargs=-1, metavar="-- COMMAND [ARGS]...")
def command(
    policy: Policy,
    argv: tuple[str, ...],
    as_json: bool,
    commit: bool,
    ask: bool,
    expose: list[Port],
) -> int:
    """Run a command in a fresh sandbox.

    It reaches only the hosts in --allow-hosts, and those you agree to under --ask. What was
    refused is listed at the end; --explain adds the flags that would allow it.

    The current folder is the workspace. Changes to it are kept aside for `ringfence diff` and
    `ringfence commit`, unless you pass --commit or --workspace-mode write. Give "none" to lift a
    limit.

    If stdin, stdout and stderr are all a terminal, the command gets a terminal of its own, and
    Ctrl-] three times kills it. Otherwise its streams are pipes.

    On Windows, use --isolation wasm, where the current folder is read-only by default, or WSL 2.

    The exit status is the command's, or 124 for a timeout, 125 for ringfence's own errors, 126 or
    127 if the command can't be started, and 128+N for a signal or another limit.

    \b
    Examples:
      ringfence run -- python3 script.py
      ringfence run --memory 1GiB --timeout 5m --read ~/data -- ./analyse
      ringfence run --commit -- sed -i s/colour/color/ README.md
      ringfence run --preset dev -- make test
      ringfence run --allow-hosts example.com -- curl https://example.com
      ringfence run --timeout none --expose 8000 -- python3 -m http.server 8000
      ringfence run --workspace none --json -- sh -c 'ls / | wc -l'
    """
    if not argv:
        raise click.UsageError("name a command to run, as in: ringfence run -- ls -l")
    return run_in_foreground(
        in_current_folder(policy), argv, commit=commit, ask=ask, expose=expose, as_json=as_json
    )
