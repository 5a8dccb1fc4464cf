"""Reads the supervisor's private layer: protected files changed in folders written directly.

`guest/supervisor/private.py` has the layout. The layer is the sandbox's, and so hostile.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ringfence.git.shown import CONFIG, CONFIG_NAMES, ShownFile
from ringfence.paths import nearest
from ringfence.safefs.tree import FileState, Vanished, join
from ringfence.workspace import gitconfig, worktrees
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import is_folder, parents
from ringfence.workspace.layer import Allowance, LayerSurvey, Node, Status
from ringfence.workspace.transaction import Transaction
from ringfence.workspace.tree import Tree

_MOST_LISTED = 64 << 20  # bytes of `roots`


class PrivateChanges:
    """For one thread at a time. Each call takes a descriptor of the layer, and closes it."""

    def __init__(
        self,
        written: Sequence[str],
        limit: int | None,
        checkout: str | None,
        is_protected: Callable[[str], bool],
    ) -> None:
        """`checkout` lies around the workspace, and `is_protected` judges its relative paths."""
        self._is_protected = is_protected
        self._written, self._checkout, self._limit = set(written), checkout, limit
        self._folders = self._written.union(filter(None, [checkout]))
        # By folder: its last baseline, and the stamp of each root's base at that time.
        self._known: dict[str, tuple[Baseline, dict[str, object]]] = {}

    def stamps(self, fd: int) -> dict[str, object]:
        """For each written folder that has changes, a value that differs after any further one."""
        with Tree(fd, unlocks=True) as layer:
            return {
                folder: [(root, list(_walk(layer, f"files{folder}/{root}"))) for root in roots]
                for folder, roots in self._roots(layer).items()
            }

    def add_worktrees(self, fd: int) -> None:
        """Apply what no one folder's transaction can judge."""
        pointers = {}
        with Tree(fd, unlocks=True) as layer:
            for folder, roots in self._roots(layer).items():
                for path in (f"{folder}/{root}" for root in roots if folder in self._written):
                    with contextlib.suppress(Vanished):
                        if path.endswith(("/.git", "/gitdir", "/commondir")):
                            pointers[path] = layer.read(f"files{path}", worktrees.MAX_POINTER)
        worktrees.add_across(pointers, self._written)

    @contextlib.contextmanager
    def transaction(self, fd: int, folder: str) -> Iterator[Transaction]:
        """The changes to `folder`, of which only the harmless ones are not protected."""
        with Tree(fd, unlocks=True) as layer:
            roots = self._roots(layer).get(folder, [])
            baseline = self._baseline(layer, folder, roots)
            shown = list(_configs(layer, folder, roots))
            mixed = self._mixed(layer, folder, roots) if folder == self._checkout else set()
            files = (
                os.open(".", os.O_RDONLY, dir_fd=layer.folder(f"files{folder}")) if roots else None
            )
        tops = set(roots)

        def protected(path: str) -> bool:
            """To name a folder that is protected whole is to name all that is in it."""
            if not path.endswith("*/*"):
                return True
            if folder != self._checkout:
                return not tops.isdisjoint(parents(path))
            return path[:-4] not in mixed or self._is_protected(path)

        changes = Transaction(
            layer=files,
            root=folder,
            baseline=baseline,
            protected=protected,
            shown=shown,
            limit=self._limit,
            survey=lambda tree, allowance: _Survey(tree, allowance, roots, baseline).top,
        )
        with contextlib.closing(changes):
            yield changes

    def _mixed(self, layer: Tree, folder: str, roots: list[str]) -> set[str]:
        """The folders with a change in them that the host may execute."""
        top = f"files{folder}/"
        paths = {path.removeprefix(top) for root in roots for path, _ in _walk(layer, top + root)}
        return {
            up for path in filter(self._is_protected, paths.union(roots)) for up in parents(path)
        }

    def _roots(self, layer: Tree) -> dict[str, list[str]]:
        """By written folder, the relative paths that were copied up."""
        found: dict[str, list[str]] = {}
        with contextlib.suppress(Vanished):
            for path in sorted(os.fsdecode(layer.read("roots", _MOST_LISTED)).split("\0")):
                folder = nearest(path, self._folders)
                if folder and folder != path and path == os.path.normpath(path):
                    found.setdefault(folder, []).append(path[len(folder) + 1 :])
        return found

    def _baseline(self, layer: Tree, folder: str, roots: list[str]) -> Baseline:
        """Each root as it was copied up, or as a commit has left it since."""
        earlier, stamped = self._known.get(folder, (Baseline(0, {}), {}))
        baseline, top = Baseline(0, {}), f"bases{folder}/"
        stamps: dict[str, object] = {root: layer.look(top + root) for root in roots}
        unchanged = {root for root in roots if root in stamped and stamps[root] == stamped[root]}
        for path, row in earlier.agreements().items():
            if not unchanged.isdisjoint((path, *parents(path))):
                baseline.agree(path, FileState(*row) if row else None)
        for root in stamps.keys() - unchanged:
            for path, entry in _walk(layer, top + root):
                baseline.agree(path.removeprefix(top), layer.identify(path, entry))
        self._known[folder] = baseline, stamps
        return baseline


class _Survey(LayerSurvey):
    """Takes only the roots and the folders above them. What has no base is new."""

    def __init__(
        self, layer: Tree, allowance: Allowance, roots: Iterable[str], baseline: Baseline
    ) -> None:
        self._roots, self._baseline = set(roots), baseline
        self._above = {folder for root in self._roots for folder in parents(root)}
        super().__init__(layer, allowance)

    def _entries(self, folder: str, node: Node) -> list[Status]:
        entries = super()._entries(folder, node)
        if self._roots.isdisjoint((folder, *parents(folder))):
            wanted = self._roots | self._above
            entries = [entry for entry in entries if join(folder, entry[0]) in wanted]
        agreed = self._baseline.agreed.setdefault(folder, {})
        for name, _ in entries:
            if join(folder, name) not in self._above:
                agreed.setdefault(name, None)
        return entries


def _configs(layer: Tree, folder: str, roots: list[str]) -> Iterator[ShownFile]:
    """Each git config that was copied up, as the sandbox then had it."""
    for root in (root for root in roots if root.rpartition("/")[2] in CONFIG_NAMES):
        with contextlib.suppress(ValueError, Vanished):
            if entry := layer.look(base := f"bases{folder}/{root}"):
                data = gitconfig.read(layer, base, entry)
                yield ShownFile(f"{folder}/{root}", CONFIG, data, entry.mode, 0, 0, ())


def _walk(layer: Tree, top: str) -> Iterator[tuple[str, FileState]]:
    pending = [top]
    while pending:
        if entry := layer.look(path := pending.pop()):
            yield path, entry
            if is_folder(entry):
                pending += sorted(join(path, name) for name in layer.names(path))
