"""Runs one program in a fresh sandbox, on this process's streams, for `run` and `shell`.

Afterwards it commits or keeps the program's changes, and lists what the sandbox refused.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from ringfence import state
from ringfence.cli import messages
from ringfence.cli.flags import audited
from ringfence.cli.messages import print_json, say
from ringfence.errors import Denied, PolicyError, SandboxError, Unavailable
from ringfence.platform import HAS_FORK_SERVER, portable
from ringfence.policy import Policy, run_limits
from ringfence.policy.fields import FIELDS
from ringfence.result import Denial, Result
from ringfence.status import NOT_FOUND, OWN_ERROR, exit_status

if sys.platform == "win32":
    from ringfence.platform import windows_console as terminal
    from ringfence.platform.windows_console import connected, stream_output
else:
    from ringfence.cli import terminal
    from ringfence.cli.relay import connected, stream_output

if TYPE_CHECKING:
    from ringfence.events import Event
    from ringfence.sandbox.sync import Sandbox

_KEPT = 1000
_SHOWN, _EXPLAINED = 10, 50
_WIDEST = 400  # Characters of a target or a fix.

Port: TypeAlias = tuple[int, int | None]
"""A port inside, and the host's port for it if one was chosen."""


def _parse_ports(
    ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> list[Port]:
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
    callback=_parse_ports,
    help="Make a port inside reachable on the host's loopback. [repeatable]",
)

commit_option = click.option(
    "--commit", is_flag=True, help="Apply the changes to the workspace if the status is 0."
)
ask_option = click.option(
    "--ask", is_flag=True, help="Ask on the terminal about each unlisted host or refused command."
)


def run_in_foreground(
    policy: Policy,
    argv: Sequence[str],
    *,
    commit: bool,
    ask: bool,
    expose: Sequence[Port],
    as_json: bool = False,
    env: Mapping[str, str] | None = None,
) -> int:
    """Run the program to its end, report on it, and return our exit status."""
    # Imported late, so that --help and a bad policy answer at once.
    from ringfence.sandbox import internal
    from ringfence.sandbox.files.review import is_overlay
    from ringfence.sandbox.sync import Sandbox

    portable.require_backend(policy.backend, policy.isolation)
    if ask:
        portable.refuse_on_windows("--ask", "leave it out")
    if commit or is_overlay(policy):
        what = "--commit" if commit else "--workspace-mode overlay"
        portable.refuse_on_windows(what, "pass --workspace-mode write or read")
    if commit and not is_overlay(policy):
        raise PolicyError(f"--commit: {_why_no_commit(policy)}")
    dropped = (
        _reserve_store_space(policy, commit=commit, quiet=as_json) if is_overlay(policy) else []
    )
    limits = run_limits(policy, {})._asdict()
    if limits["output"] is None and not as_json:
        del limits["output"]  # Or the result would keep all that is streamed.
    console = terminal.Terminal(messages.stderr, raw=terminal.is_interactive() and not as_json)
    variables = {**(terminal.variables() if console.raw else {}), **(env or {})}
    variables = {name: value for name, value in variables.items() if name not in policy.env}
    details, is_all_lost = {}, False
    asker = None
    if ask:
        from ringfence.cli.relay import Asker

        asker = Asker(console)
    heard = Denials()  # Some denials are found only as the sandbox closes, so no result has them.
    with (
        _reporting(heard, quiet=as_json, explain=policy.explain),
        Sandbox(audited(policy), on_event=partial(_on_event, console, heard), approve=asker) as box,
    ):
        _drop_unused_fork_server()
        _expose_all(box, expose)
        with (
            _keep_changes_on_failure(box),
            connected(
                lambda: box.spawn(
                    list(argv), pty=console.raw and terminal.size(), env=variables, **limits
                ),
                console,
            ) as process,
            asker.during(process) if asker else nullcontext(),
        ):
            result = process.wait() if as_json else stream_output(process, console)
        heard.add(result.denials)
        if not as_json:
            _explain(result, policy, argv)
        # Most commands change nothing, and the code that compares is slow to import.
        if is_overlay(policy) and (
            commit or as_json or internal.may_have_changes(internal.unwrap(box))
        ):
            from ringfence.cli.changes import settle

            outcome = settle(box, commit=commit and result.ok, quiet=as_json)
            details["changes"] = {**outcome, "dropped": dropped}
            is_all_lost = bool(outcome["left_out"]) and not (outcome["id"] or outcome["committed"])
    if as_json:
        result = dataclasses.replace(result, denials=heard.all())
        print_json({**result.to_dict(), **details})
    if is_all_lost:
        say("none of the run's changes could be kept")
    return exit_status(result) or OWN_ERROR * is_all_lost


def _drop_unused_fork_server() -> None:
    """End the fork server that `main` started early, unless the sandbox took it."""
    if HAS_FORK_SERVER:
        from ringfence.backends import fork_server

        fork_server.drop_ahead()


@contextmanager
def _keep_changes_on_failure(box: Sandbox) -> Iterator[None]:
    """Keep the run's changes even if the sandbox dies or stdout's reader goes away."""
    from ringfence.sandbox import internal
    from ringfence.sandbox.files.review import is_overlay

    try:
        yield
    except (SandboxError, OSError, KeyboardInterrupt):
        inner = internal.unwrap(box)
        if is_overlay(box.policy) and internal.has_run(inner) and internal.has_files(inner):
            from ringfence.cli.changes import settle

            try:
                settle(box, commit=False, quiet=False)
            except (SandboxError, OSError) as error:
                say(f"the run's changes could not be kept: {error}")
        raise


def _reserve_store_space(policy: Policy, *, commit: bool, quiet: bool) -> list[dict[str, Any]]:
    """Check that the run's changes can be stored. Returns the pending sets dropped to make room."""
    dropped = []
    with suppress(Unavailable):  # With no state folder, there are no sets.
        if os.listdir(state.state_folder("changes")):
            from ringfence.workspace import quota

            dropped = quota.admit(os.path.realpath(policy.workspace or "."))
    if not commit:  # A commit can go straight from the sandbox to the workspace.
        state.require_free_space()
    for old in () if quiet else dropped:
        say(f"to make room, dropped the pending set {old.id} of only git-ignored files")
    return [dataclasses.asdict(old) for old in dropped]


def _why_no_commit(policy: Policy) -> str:
    if policy.workspace is None:
        return "there is no workspace to apply changes to; name one with --workspace"
    return (
        f"--workspace-mode {policy.workspace_mode} keeps no changes to apply; "
        "add --workspace-mode overlay"
    )


@contextmanager
def _reporting(denials: Denials, *, quiet: bool, explain: bool) -> Iterator[None]:
    """Print the denials afterwards, even if the run ended in an error."""
    try:
        yield
    except Denied:
        quiet = quiet or not explain  # Nothing ran, and the error says the same.
        raise
    finally:
        if not quiet:
            denials.report(explain=explain)


def _on_event(console: terminal.Terminal, denials: Denials, event: Event) -> None:
    if event.kind == "denial":
        data, allow = event.data, event.data.get("allow")
        denials.add([Denial(data["kind"], data["target"], data["fix"], allow and tuple(allow))])
    elif event.kind == "limit.warning" and (field := FIELDS.get(event.data["limit"])):
        flag = event.data["limit"].replace("_", "-")
        console.say(f"warning: nearing the limit --{flag} {field.show(event.data['max'])}")


def _explain(result: Result, policy: Policy, argv: Sequence[str]) -> None:
    """Print the cause of an ending that the program couldn't report itself, such as a limit."""
    # As in a shell, Ctrl-C and a closed pipe need no message.
    expected = result.reason == "signaled" and result.signal in (signal.SIGINT, portable.SIGPIPE)
    if result.reason != "exited" and not expected:
        say(result.message)
    elif result.truncated and policy.output is not None:  # With no limit, all was streamed.
        say("the middle of the output was left out; --output raises the limit")
    if result.exit_code == NOT_FOUND and len(argv) == 1 and " " in argv[0]:
        say("a shell line needs a shell: ringfence run -- sh -c 'LINE'")


def _expose_all(box: Sandbox, ports: Iterable[Port]) -> None:
    for port, host_port in ports:
        host, host_port = box.expose(port, host_port)
        say(f"port {port} is at {host}:{host_port}")


class Denials:
    """Collects a run's denials, without repeats and in order, and prints them with their fixes."""

    def __init__(self) -> None:
        self._seen: dict[Denial, Denial] = {}

    def add(self, denials: Iterable[Denial]) -> None:
        for denial in denials:
            # Held-back changes, such as a new git hook, get extra room, so a flood can't hide them.
            has_room = len(self._seen) < _KEPT * (2 if denial.kind == "protected" else 1)
            if denial.allow if denial in self._seen else has_room:
                self._seen[denial] = denial

    def all(self) -> list[Denial]:
        return list(self._seen.values())

    def report(self, *, explain: bool) -> None:
        kinds: dict[str, list[Denial]] = {}
        for denial in self.all():
            kinds.setdefault(denial.kind, []).append(denial)
        most, shown = _EXPLAINED if explain else _SHOWN, []
        for kind, denials in kinds.items():
            shown += denials[:most]
            for denial in denials[:most]:
                say(f"{kind}: {_cut(denial.target)}; {_cut(denial.fix)}")
            if len(denials) > most:
                say(f"{kind}: and {len(denials) - most} more; --json lists them")
        if explain:
            _suggest(shown)


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}…"


def _suggest(denials: list[Denial]) -> None:
    wanted: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(denial.allow for denial in denials if denial.allow):
        if _is_faithful(name, value):
            wanted.setdefault(name, []).append(value)
    if not wanted:
        return
    flags = (
        f"--{name.replace('_', '-')} {shlex.quote(value)}"
        for name, values in wanted.items()
        for value in values
    )
    say("if you trust the program with these, add the flags:", details=[" ".join(flags)])
    say("or add to a policy file:", details=[_toml(*item) for item in wanted.items()])


def _is_faithful(name: str, value: str) -> bool:
    """Whether a value that the program chose is safe to suggest: printable, and a single item."""
    splits = "," in value and FIELDS[name].kind.metavar == "HOST"
    return value.isprintable() and len(value) <= _WIDEST and not splits


def _toml(name: str, values: list[str]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    if "=" not in FIELDS[name].kind.metavar:
        return f"{name} = [{', '.join(map(quoted, values))}]"
    table = dict(value.partition("=")[::2] for value in values)
    return f"{name} = {{ {', '.join(f'{quoted(k)} = {quoted(v)}' for k, v in table.items())} }}"
