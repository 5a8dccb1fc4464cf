"""Bounds the store of pending changes, by refusing to start a run that could add to a full one.

Once a run is admitted, its set is kept whatever its size. The modules that load a set are
imported only when the store is full.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringfence import state
from ringfence.errors import RingfenceError, SandboxError, Unavailable
from ringfence.policy.kinds import format_size

if TYPE_CHECKING:
    from ringfence.workspace.pending import Summary

MAX_SETS = 20  # for one workspace
MAX_BYTES = 1 << 30
MAX_TOTAL_SETS = 500
MAX_TOTAL_BYTES = 10 << 30


def admit(root: str) -> list[Summary]:
    """Make sure of room for one more set of the workspace `root`, or raise `SandboxError`.

    Returns the sets that were dropped for it, which held only files that git ignores.
    """
    if not _problem(root, _sizes()):
        return []
    from ringfence.workspace import store

    sets, dropped = store.summaries(strict=False), []
    for summary in reversed(sets.copy()):
        sizes = [(each.workspace, each.size) for each in sets]
        if not _problem(root, sizes):
            break
        # Another project's sets can't make room in this one's share.
        if summary.workspace == root or not _own_problem(root, sizes):
            with contextlib.suppress(RingfenceError, OSError):
                if store.discard_if_ignored(summary):
                    sets.remove(summary)
                    dropped.append(summary)
    if problem := _problem(root, [(each.workspace, each.size) for each in sets]):
        raise SandboxError(problem)
    return dropped


def _problem(root: str, sizes: list[tuple[str, int]]) -> str | None:
    if problem := _own_problem(root, sizes):
        return problem
    by_workspace: dict[str, int] = {}
    for workspace, size in sizes:
        # No one project, however large its last set, can fill the store for the others.
        by_workspace[workspace] = min(by_workspace.get(workspace, 0) + size, MAX_BYTES)
    if len(sizes) < MAX_TOTAL_SETS and sum(by_workspace.values()) < MAX_TOTAL_BYTES:
        return None
    return (
        f"the store of pending changes is full ({_amount(size for _, size in sizes)}; it holds "
        f"{MAX_TOTAL_SETS} or {format_size(MAX_TOTAL_BYTES)}), so nothing was run. See them with "
        "`ringfence diff --list`, then `ringfence commit ID` or `ringfence discard ID`"
    )


def _own_problem(root: str, sizes: list[tuple[str, int]]) -> str | None:
    own = [size for workspace, size in sizes if workspace == root]
    if len(own) < MAX_SETS and sum(own) < MAX_BYTES:
        return None
    return (
        f"the store of pending changes is full for {root} ({_amount(own)}; a folder may have "
        f"{MAX_SETS} or {format_size(MAX_BYTES)}), so nothing was run. In that folder, review them "
        "with `ringfence diff`, then `ringfence commit` or `ringfence discard` (--all drops all)"
    )


def _amount(sizes: Iterable[int]) -> str:
    each = list(sizes)
    return f"{len(each)} set{'s' * (len(each) != 1)}, {format_size(sum(each))}"


def _sizes() -> list[tuple[str, int]]:
    """Each legible set's workspace and size, from the first line of its manifest."""
    try:
        sets_folders = _folders(state.state_folder("changes"))
    except Unavailable:
        return []
    found = []
    for sets_folder in sets_folders:
        for folder in _folders(sets_folder):
            import json

            with (
                contextlib.suppress(OSError, ValueError, TypeError, KeyError),
                open(f"{folder}/manifest") as manifest,
            ):
                summary = json.loads(manifest.readline())
                found.append((str(summary["workspace"]), int(summary["size"])))
    return found


def _folders(path: str) -> list[str]:
    try:
        return [f"{path}/{name}" for name in os.listdir(path)]
    except OSError:
        return []
