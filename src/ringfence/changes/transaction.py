"""A live sandbox's changes to its workspace."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ringfence.changes import apply, patch, pending, selection, store
from ringfence.changes.baseline import Baseline
from ringfence.changes.compare import Comparison
from ringfence.changes.edits import Edit, listed
from ringfence.changes.layer import Allowance, Node, survey
from ringfence.changes.pending import PendingSet
from ringfence.changes.replica import Manifest, Survey
from ringfence.changes.tree import Tree, Vanished
from ringfence.errors import Conflict, PolicyError
from ringfence.result import Change

T = TypeVar("T")

_RETRIES = 4  # when a file goes while it is being read


class _View(NamedTuple):
    layer: Tree
    host: Tree | None
    edits: list[Edit]
    covers: list[str]
    protected_folders: list[str]
    allowance: Allowance


class Proposal(NamedTuple):
    """What a commit would apply. The `seal` stands for exactly these paths, modes and contents."""

    changes: list[Change]
    patch: str
    seal: str


class Transaction:
    """Owns `layer`, an overlay's upper folder above `root`. For one thread at a time.

    With a `manifest`, `layer` is instead a whole copy of `root`, which began as that says.
    With no `layer` nothing can change, and with no `root` the workspace is scratch. Whatever
    changed on the host since `baseline` is the user's. `limit` is the policy's `disk`.
    `survey` builds the tree of nodes, for a layer that marks deletions in a way of its own.
    """

    def __init__(
        self,
        *,
        layer: int | None,
        root: str | None,
        baseline: Baseline,
        protected: Callable[[str], bool],
        limit: int | None,
        manifest: Manifest | None = None,
        survey: Callable[[Tree, Allowance], Node] = survey,
    ) -> None:
        self._layer, self._root, self._manifest = layer, root, manifest
        self._protected, self._limit = protected, limit
        self._baseline, self._survey = baseline, survey

    def changes(self) -> list[Change]:
        return self._look(lambda view: listed(view.edits)) or []

    def diff(self) -> str:
        return self._look(lambda view: patch.render(view.edits, view.host, view.layer.read)) or ""

    def propose(self, paths: selection.Paths = None, inside: str = "") -> Proposal | None:
        """Describe a commit, from copies that the sandbox can't change meanwhile."""
        root = self._require_root()
        named = selection.relative(paths, root, inside)

        def describe(view: _View) -> Proposal | None:
            if not (staged := _stage_chosen(shelf, root, view, named)).edits:
                return None
            text = patch.render(staged.edits, view.host, staged.read)
            return Proposal(listed(staged.edits), text, _seal(staged.edits))

        with store.locked(root) as shelf:  # Unlocking sweeps the copies away.
            return self._look(describe)

    def commit(
        self, paths: selection.Paths = None, inside: str = "", seal: str | None = None
    ) -> list[Change]:
        """Apply the changes, or those at and beneath `paths`, and return them.

        With a proposal's `seal`, apply them only if they are still what it described.
        """
        root = self._require_root()
        named = selection.relative(paths, root, inside)
        if self._layer is None:
            return listed(selection.beneath([], named))

        def stage(view: _View) -> tuple[_View, PendingSet]:
            return view, _stage_chosen(shelf, root, view, named)

        with store.locked(root) as shelf:
            apply.complete(root)
            if not (staged := self._look(stage)):
                return []
            view, changes = staged
            chosen = changes.edits
            if seal not in (None, _seal(chosen)):
                raise Conflict(
                    "the files changed after they were shown for approval, so nothing was "
                    "committed; stop what is writing to them, and ask again"
                )
            apply.commit(changes, chosen, keep=False)
        for edit in chosen:
            self._baseline.agree(edit.path, edit.new)
        done = {edit.path for edit in chosen}
        self._baseline.seal(view.covers, (edit for edit in view.edits if edit.path not in done))
        return listed(chosen)

    def keep(self) -> PendingSet | None:
        """Put the changes, if there are any, in the store, where they outlive the sandbox."""
        root = self._require_root()

        def save(view: _View) -> PendingSet | None:
            if not view.edits:
                return None
            with store.locked(root) as shelf:
                changes = _stage(shelf, root, view, view.edits)
                changes.save()
                store.drop_repeats(changes)
            return changes

        return self._look(save)

    def close(self) -> None:
        if self._layer is not None:
            os.close(self._layer)
            self._layer = None

    def _require_root(self) -> str:
        if self._root is None:
            raise PolicyError(
                "workspace: a scratch workspace has no folder to commit to; open the sandbox with "
                'workspace="PATH", or take files out with files.download()'
            )
        return self._root

    def _look(self, work: Callable[[_View], T]) -> T | None:
        if self._layer is None:
            return None
        for _ in range(_RETRIES):
            with contextlib.suppress(Vanished):
                return self._look_once(self._layer, work)
        return self._look_once(self._layer, work)

    def _look_once(self, fd: int, work: Callable[[_View], T]) -> T:
        with contextlib.ExitStack() as stack:
            is_copy = self._manifest is not None
            layer = stack.enter_context(Tree(os.dup(fd), unlocks=is_copy))
            host = stack.enter_context(Tree.of_workspace(self._root)) if self._root else None
            allowance = Allowance(self._limit, of_copy=is_copy)
            if self._manifest is None:
                top = self._survey(layer, allowance)
            else:
                top = Survey(layer, self._manifest, allowance, self._baseline).top
            found = Comparison(top, layer, host, self._baseline)
            folders = selection.protect(found.edits, self._protected)
            return work(_View(layer, host, found.edits, found.covers, folders, allowance))


def _seal(edits: list[Edit]) -> str:
    outcome = [(edit.path, edit.new and edit.new[:4]) for edit in edits]
    return hashlib.sha256(ascii(outcome).encode()).hexdigest()


def _stage_chosen(shelf: str, root: str, view: _View, named: set[str] | None) -> PendingSet:
    chosen = selection.choose(view.edits, named, view.protected_folders)
    apply.refuse([edit.path for edit in chosen if edit.conflict])
    return _stage(shelf, root, view, chosen)


def _stage(shelf: str, root: str, view: _View, edits: list[Edit]) -> PendingSet:
    assert view.host
    changes = PendingSet.begin(shelf, root, view.protected_folders)
    view.allowance.renew()
    try:
        for edit in edits:
            changes.stage(edit, view.layer, view.host, view.allowance)
    except BaseException:
        pending.remove(changes.folder)
        raise
    return changes
