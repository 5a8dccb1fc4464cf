"""Keeps, finds and lists pending changes, for `run`, `shell`, `diff`, `commit` and `discard`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ringfence.cli.messages import say
from ringfence.errors import PolicyError, RingfenceError, SandboxError
from ringfence.policy.kinds import format_size
from ringfence.result import Change
from ringfence.workspace import report, store
from ringfence.workspace.edits import listed, parents
from ringfence.workspace.pending import Summary
from ringfence.workspace.report import Report
from ringfence.workspace.repositories import git_folders

if TYPE_CHECKING:
    from ringfence.sandbox.sync import Sandbox
    from ringfence.workspace import Transaction

T = TypeVar("T")

_MOST_LISTED = 20


def settle(box: Sandbox, *, commit: bool, quiet: bool) -> dict[str, Any]:
    """Apply or keep an overlay's changes, before its sandbox closes. Returns details for JSON."""
    applied, planned, denied = [], Report(), {}
    try:
        if commit:  # Describe it first: after the commit, the host no longer has the refs' old ids.
            planned = _use(box, lambda changed: changed.inspect(report.of_commit)) or planned
            applied = box.commit()
            denied = _use(box, lambda changed: changed.left_out)
    except RingfenceError:
        _keep(box, quiet, denied)
        raise
    # A file may prove too large only when copied, and its git folder is then left out too.
    folders = {folder for change in applied for folder in parents(change.path)}
    planned.refs = [ref for ref in planned.refs if ref.repository in folders]
    if not quiet and applied:
        show(f"committed {count(len(applied))}:", planned, applied)
        show_refs(planned, applied=True)
    summary, left = _keep(box, quiet, denied)
    both = Report(
        refs=list(dict.fromkeys(planned.refs + left.refs)),
        ignored=planned.ignored | left.ignored,
        left_out=left.left_out,
    )
    outcome = {"committed": as_data(applied), "pending": as_data(left.changes)}
    return {"id": summary and summary.id, **outcome, **both.as_data()}


def _use(box: Sandbox, work: Callable[[Transaction], T]) -> T:
    from ringfence.sandbox import internal
    from ringfence.waiting import block

    return block(internal.with_transaction(internal.unwrap(box), work))


def _keep(box: Sandbox, quiet: bool, denied: dict[str, str]) -> tuple[Summary | None, Report]:
    """Store the uncommitted changes as a pending set, and report them.

    The paths in `denied` are not listed here, since the run's denials include them.
    """
    from ringfence.sandbox import internal
    from ringfence.waiting import block

    kept, left_out = block(internal.keep_changes(internal.unwrap(box)))
    found = Report(listed(kept.edits) if kept else [])
    if kept:
        # The set is stored by now. If it can't be described, a plain list will do.
        with suppress(SandboxError, OSError), store.sides(kept) as sides:
            found = report.describe(sides)
        with suppress(OSError):
            store.sweep()
    found.left_out = left_out
    if not quiet:
        unsaid = Report(left_out={p: why for p, why in left_out.items() if p not in denied})
        if kept:
            _announce(kept.summary, found, unsaid)
        else:
            show_left_out(unsaid)
    return kept.summary if kept else None, found


def _announce(summary: Summary, found: Report, unsaid: Report) -> None:
    show(f"{count(len(found.changes))} kept as {summary.id}, not yet applied:", found)
    show_refs(found, applied=False)
    show_left_out(unsaid)
    show_holds(found, found.changes, summary)
    which = _which(summary)
    say(f"next: ringfence diff{which}, then ringfence commit{which} or discard{which}")
    if earlier := len(store.summaries(summary.workspace, strict=False)) - 1:
        say(
            f"this run did not see {count(earlier, 'earlier set')} of pending changes: "
            "ringfence diff --list"
        )


def _which(summary: Summary) -> str:
    """The set's id as an argument for a suggested command, or "" if it is the default set."""
    is_default = _current_workspace() == summary.workspace and all(
        other.created <= summary.created
        for other in store.summaries(summary.workspace, strict=False)
    )
    return "" if is_default else f" {summary.id}"


def show(heading: str, found: Report, changes: list[Change] | None = None) -> None:
    _say_some(heading, found.lines(changes))


def show_left_out(found: Report) -> None:
    if found.left_out:
        _say_some("left out:", found.left_out_lines())


def _say_some(heading: str, lines: list[str]) -> None:
    say(heading)
    for line in lines[:_MOST_LISTED]:
        say(f"  {line}")
    if len(lines) > _MOST_LISTED:
        say(f"  and {len(lines) - _MOST_LISTED} more")


def show_refs(found: Report, *, applied: bool) -> None:
    if found.refs:
        say("in git:" if applied else "in git, inside the sandbox:")
    for line in found.ref_lines():
        say(f"  {line}")
    if applied and any(ref.kind in ("deleted", "damaged") for ref in found.refs):
        say("your commits all stay, until git prunes them; to restore one: git branch NAME ID")


def show_holds(found: Report, changes: list[Change], summary: Summary) -> None:
    for reason in found.holds(changes):
        say(f"held back: {reason}")
    if found.nameable(changes):
        command = f"ringfence commit{_which(summary)} PATH"
        say(f"a commit takes a [protected] path only by name: {command}")


def count(number: int, noun: str = "change") -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def as_data(changes: list[Change]) -> list[dict[str, Any]]:
    return [asdict(change) for change in changes]


def describe(summary: Summary) -> str:
    made = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(summary.created))
    size, note = format_size(summary.size), "  (commit interrupted)" * summary.interrupted
    return f"{summary.id}  {made}  {count(summary.changes)}, {size}  {summary.workspace}{note}"


def mention_others(summary: Summary) -> None:
    sets = store.summaries(summary.workspace, strict=False)
    if others := sum(other.id != summary.id for other in sets):
        say(f"{count(others, 'other set')} of changes pending here: ringfence diff --list")


def set_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
    workspace = click.option(
        "--workspace", metavar="PATH", help="The folder that was changed. [default: this one]"
    )
    decorated: Callable[..., Any] = workspace(as_json(callback))
    return decorated


def sets_of(workspace: str | None) -> list[Summary]:
    """The pending sets of `workspace`, or of the current workspace, newest first."""
    return store.summaries(os.path.realpath(workspace) if workspace else _current_workspace())


def follow_moves(workspace: str | None) -> None:
    """Re-attach the pending sets of `workspace`, or of the current one, if it was moved."""
    with suppress(FileNotFoundError):  # The current folder may be gone.
        store.follow([os.path.realpath(workspace)] if workspace else _candidates())


def pick(words: tuple[str, ...], workspace: str | None) -> tuple[Summary | None, list[str] | None]:
    """The set that `[ID] [PATH]...` means, if there is one, and the paths."""
    follow_moves(workspace)
    by_id = {summary.id: summary for summary in store.summaries(strict=False)}
    if words and words[0] in by_id:
        summary, words = by_id[words[0]], words[1:]
        if workspace and os.path.realpath(workspace) != summary.workspace:
            if not os.path.isdir(summary.workspace):
                raise PolicyError(
                    f"{workspace} is not known to be the folder of {summary.id}: {summary.advice()}"
                )
            raise PolicyError(f"{summary.id} is for {summary.workspace}; leave out --workspace")
    elif sets := sets_of(workspace):
        summary = next((summary for summary in sets if summary.interrupted), sets[0])
    elif words:
        raise nothing_pending(workspace)
    else:
        return None, None
    # Within the workspace, paths start from where the user is, as they do for git.
    here = os.getcwd()
    start = here if summary.workspace in (here, *parents(here)) else ""
    return summary, [word and os.path.join(start, word) for word in words] or None


def nothing_pending(workspace: str | None) -> PolicyError:
    return PolicyError(
        f"no changes are pending for {os.path.realpath(workspace or '.')}; "
        "`ringfence diff --list` shows those of every folder"
    )


def _current_workspace() -> str:
    """The nearest folder that has pending changes: this one, one above it, or its git folder."""
    pending = {summary.workspace for summary in store.summaries(strict=False)}
    return next((folder for folder in _candidates() if folder in pending), os.getcwd())


def _candidates() -> list[str]:
    folders = [here := os.getcwd(), *filter(None, parents(here))]
    # A worktree or subfolder in write mode keeps its held-back git settings under the git folder.
    if found := next(filter(None, map(git_folders, folders)), None):
        folders.append(os.path.realpath(found[1]))
    return folders
