"""A live sandbox's changes to its workspace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ringfence.changes import apply, patch, pending, selection, store
from ringfence.changes.baseline import Baseline
from ringfence.changes.compare import Comparison
from ringfence.changes.edits import Edit, listed
from ringfence.changes.layer import Allowance, survey
from ringfence.changes.pending import PendingSet
from ringfence.changes.replica import Manifest, Survey
from ringfence.changes.tree import Tree, Vanished
from ringfence.errors import PolicyError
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


class Transaction:
    """Owns `layer`, an overlay's upper folder above `root`. For one thread at a time.

    With a `manifest`, `layer` is instead a whole copy of `root`, which began as that says.
    With no `layer` nothing can change, and with no `root` the workspace is scratch. Whatever
    changed on the host since `baseline` is the user's. `limit` is the policy's `disk`.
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
    ) -> None:
        self._layer, self._root, self._manifest = layer, root, manifest
        self._protected, self._limit = protected, limit
        self._baseline = baseline

    def changes(self) -> list[Change]:
        return self._look(lambda view: listed(view.edits)) or []

    def diff(self) -> str:
        return self._look(lambda view: patch.render(view.edits, view.host, view.layer.read)) or ""

    def commit(self, paths: selection.Paths = None, inside: str = "") -> list[Change]:
        """Apply the changes, or those at and beneath `paths`, and return them."""
        root = self._require_root()
        named = selection.relative(paths, root, inside)
        if self._layer is None:
            return listed(selection.beneath([], named))

        def stage(view: _View) -> tuple[_View, PendingSet]:
            chosen = selection.choose(view.edits, named, view.protected_folders)
            apply.refuse([edit.path for edit in chosen if edit.conflict])
            return view, _stage(shelf, root, view, chosen)

        with store.locked(root) as shelf:
            apply.complete(root)
            if not (staged := self._look(stage)):
                return []
            view, changes = staged
            chosen = changes.edits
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
                top = survey(layer, allowance)
            else:
                top = Survey(layer, self._manifest, allowance, self._baseline).top
            found = Comparison(top, layer, host, self._baseline)
            folders = selection.protect(found.edits, self._protected)
            return work(_View(layer, host, found.edits, found.covers, folders, allowance))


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
