"""`ringfence shell`: an interactive shell in a fresh sandbox."""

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

_PER_RUN = ("timeout", "cpu_time", "output")
_PROMPT = {
    "PS1": "(ringfence) $ ",
    # Bash's start-up files set a prompt of their own, so it is marked each time it is shown.
    "PROMPT_COMMAND": '[[ $PS1 == *"(ringfence) "* ]] || PS1="(ringfence) $PS1"',
}


@click.command("shell", cls=PolicyCommand)
@commit_option
@ask_option
@expose_option
@policy_options
def command(policy: Policy, commit: bool, ask: bool, expose: list[Port]) -> int:
    """Open a shell in a fresh sandbox.

    It reaches only the hosts in --allow-hosts, and those you agree to under --ask. What was
    refused is listed at the end; --explain adds the flags that would allow it.

    The current folder is the workspace. Changes to it are kept aside for `ringfence diff` and
    `ringfence commit`, unless you pass --commit or --workspace-mode write. --timeout, --cpu-time
    and --output apply only if they are given. Ctrl-] three times kills a shell that is stuck.

    \b
    Examples:
      ringfence shell
      ringfence shell --preset dev --ask
      ringfence shell --workspace none --read ~/data --memory 1GiB
    """
    unlimited = {name: None for name in _PER_RUN if name not in policy.named}
    policy = in_current_folder(policy).replace(**unlimited)
    return run_in_foreground(
        policy, [_shell(policy)], commit=commit, ask=ask, expose=expose, env=_PROMPT
    )


def _shell(policy: Policy) -> str:
    from ringfence.plan.system import shell

    if not policy.image:
        return shell()
    from ringfence.images import resolve

    return resolve(policy.image).which("bash") or "/bin/sh"
