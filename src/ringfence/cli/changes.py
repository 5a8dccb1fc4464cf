"""What the commands share about pending changes: keeping them, finding them, listing them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ringfence.changes import store
from ringfence.changes.edits import listed, parents
from ringfence.changes.pending import Summary
from ringfence.cli.messages import say
from ringfence.errors import PolicyError, RingfenceError
from ringfence.policy.units import format_size
from ringfence.result import Change

if TYPE_CHECKING:
    from ringfence.sandbox.blocking import Sandbox

_MOST_LISTED = 20


def settle(box: Sandbox, *, commit: bool, quiet: bool) -> dict[str, Any]:
    """Apply or keep an overlay's changes, before its sandbox closes. Returns details for JSON."""
    try:
        applied = box.commit() if commit else []
    except RingfenceError:
        _keep(box, quiet)
        raise
    if not quiet and applied:
        show(f"committed {count(len(applied))}:", applied)
    return {"committed": as_data(applied), **_keep(box, quiet)}


def _keep(box: Sandbox, quiet: bool) -> dict[str, Any]:
    from ringfence.sandbox.waiting import block

    kept = block(box._twin._review.use(lambda transaction: transaction.keep()))
    if kept is None:
        return {"id": None, "pending": [], "dropped": []}
    changes, summary, dropped = listed(kept.edits), kept.summary, store.trim()
    if not quiet:
        show(f"{count(len(changes))} kept as {summary.id}, not yet applied:", changes)
        which = "" if _current_workspace() == summary.workspace else f" {summary.id}"
        say(f"next: ringfence diff{which}, then ringfence commit{which} or discard{which}")
        if earlier := len(store.summaries(summary.workspace, strict=False)) - 1:
            say(
                f"this run did not see {count(earlier, 'earlier set')} of pending changes: "
                "ringfence diff --list"
            )
        for old in dropped:
            say(f"dropped the oldest pending changes to make room: {describe(old)}")
    details = [asdict(old) for old in dropped]
    return {"id": summary.id, "pending": as_data(changes), "dropped": details}


def show(heading: str, changes: list[Change]) -> None:
    say(heading)
    # Neither a flood of files nor git's own may push the ones that matter off the list.
    ranked = sorted(changes, key=lambda c: (not c.protected, ".git" in c.path.split("/")))
    for change in ranked[:_MOST_LISTED]:
        say(f"  {change.kind:8} {'[protected] ' * change.protected}{change.path}")
    if len(changes) > _MOST_LISTED:
        say(f"  and {len(changes) - _MOST_LISTED} more")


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
    """The sets of that folder, or of the one that we are in, newest first."""
    return store.summaries(os.path.realpath(workspace) if workspace else _current_workspace())


def pick(words: tuple[str, ...], workspace: str | None) -> tuple[Summary | None, list[str] | None]:
    """The set that `[ID] [PATH]...` means, if there is one, and the paths."""
    by_id = {summary.id: summary for summary in store.summaries(strict=False)}
    if words and words[0] in by_id:
        summary, words = by_id[words[0]], words[1:]
        if workspace and os.path.realpath(workspace) != summary.workspace:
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
    """This folder, or the nearest above it that has pending changes."""
    here = os.getcwd()
    pending = {summary.workspace for summary in store.summaries(strict=False)}
    return next((folder for folder in (here, *parents(here)) if folder in pending), here)
