"""Reviews the protected files that a sandbox changed in folders that it writes directly.

The supervisor diverts those writes to a private layer, whose layout
`guest/supervisor/private/store.py` describes. The layer is hostile. `PrivateChanges` reads it as
one transaction for each folder.

`Inheritance` hands changes that are still held back to the next sandbox in the same folders. The
host's git index already describes the held versions, so a sandbox that saw the host's files
would take them for edits. An earlier set is dropped only after the new sandbox has made further
changes, and has saved a set that includes the earlier ones.
"""

from __future__ import annotations

import contextlib
import json
import marshal
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.git.shown import CONFIG, CONFIG_NAMES, ShownFile
from ringfence.paths import nearest
from ringfence.safefs.tree import FILE, FOLDER, FileState, Vanished, join
from ringfence.workspace import gitfiles, store, worktrees
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.layer import Allowance, LayerSurvey, Node, Status
from ringfence.workspace.pending import PendingSet, Summary
from ringfence.workspace.repositories import staged_ids
from ringfence.workspace.transaction import Transaction
from ringfence.workspace.tree import WorkspaceTree

_MOST_LISTED = 64 << 20  # bytes of the lists `roots` and `adopted`
MAX_FILE = 64 << 20  # as the private layer copies up

_Stamp = tuple[int, int] | str | None
# The path, the stamp of what the host has there, and the new kind ("" for none), mode, contents and
# time. `guest/supervisor/private/__init__.py` reads these.
_Row = tuple[bytes, _Stamp, str, int, bytes, int]
_STAGED = "staged"


class PrivateChanges:
    """Reads a private layer. For one thread at a time. Each call closes the `fd` that it takes."""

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
        with WorkspaceTree(fd, unlocks=True) as layer:
            return {
                folder: [(root, list(_walk(layer, f"files{folder}/{root}"))) for root in roots]
                for folder, roots in self._roots(layer).items()
            }

    def add_worktrees(self, fd: int) -> None:
        """Apply new worktrees whose pointers span two folders, which no one transaction sees."""
        pointers = {}
        with WorkspaceTree(fd, unlocks=True) as layer:
            for folder, roots in self._roots(layer).items():
                for path in (f"{folder}/{root}" for root in roots if folder in self._written):
                    with contextlib.suppress(Vanished):
                        if path.endswith(("/.git", "/gitdir", "/commondir")):
                            pointers[path] = layer.read(f"files{path}", worktrees.MAX_POINTER)
        worktrees.add_across(pointers, self._written)

    @contextlib.contextmanager
    def transaction(self, fd: int, folder: str) -> Iterator[Transaction]:
        """The changes to `folder`, of which only the harmless ones are not protected."""
        with WorkspaceTree(fd, unlocks=True) as layer:
            roots = self._roots(layer).get(folder, [])
            baseline = self._baseline(layer, folder, roots)
            shown = list(_configs(layer, folder, roots))
            mixed = self._mixed(layer, folder, roots) if folder == self._checkout else set()
            files = (
                os.open(".", os.O_RDONLY, dir_fd=layer.folder(f"files{folder}")) if roots else None
            )
        tops = set(roots)

        def protected(path: str) -> bool:
            """Every file here is protected. Naming a wholly protected folder names its files."""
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
            survey=lambda tree, allowance: _PrivateSurvey(tree, allowance, roots, baseline).top,
        )
        with contextlib.closing(changes):
            yield changes

    def _mixed(self, layer: WorkspaceTree, folder: str, roots: list[str]) -> set[str]:
        """The folders with a change in them that the host may execute."""
        top = f"files{folder}/"
        paths = {path.removeprefix(top) for root in roots for path, _ in _walk(layer, top + root)}
        return {
            up for path in filter(self._is_protected, paths.union(roots)) for up in parents(path)
        }

    def _roots(self, layer: WorkspaceTree) -> dict[str, list[str]]:
        """By written folder, the relative paths that were copied up."""
        found: dict[str, list[str]] = {}
        with contextlib.suppress(Vanished):
            for path in sorted(os.fsdecode(layer.read("roots", _MOST_LISTED)).split("\0")):
                folder = nearest(path, self._folders)
                if folder and folder != path and path == os.path.normpath(path):
                    found.setdefault(folder, []).append(path[len(folder) + 1 :])
        return found

    def _baseline(self, layer: WorkspaceTree, folder: str, roots: list[str]) -> Baseline:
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


class _PrivateSurvey(LayerSurvey):
    """Takes only the roots and the folders above them. What has no base is new."""

    def __init__(
        self, layer: WorkspaceTree, allowance: Allowance, roots: Iterable[str], baseline: Baseline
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


def _configs(layer: WorkspaceTree, folder: str, roots: list[str]) -> Iterator[ShownFile]:
    """Each git config that was copied up, as the sandbox then had it."""
    for root in (root for root in roots if root.rpartition("/")[2] in CONFIG_NAMES):
        with contextlib.suppress(ValueError, Vanished):
            if entry := layer.look(base := f"bases{folder}/{root}"):
                data = gitfiles.read_config(layer, base, entry)
                yield ShownFile(f"{folder}/{root}", CONFIG, data, entry.mode, 0, 0, ())


def _walk(layer: WorkspaceTree, top: str) -> Iterator[tuple[str, FileState]]:
    pending = [top]
    while pending:
        if entry := layer.look(path := pending.pop()):
            yield path, entry
            if is_folder(entry):
                pending += sorted(join(path, name) for name in layer.names(path))


class Inheritance:
    """Offers earlier sets to a new sandbox. For one thread at a time. Each call closes its `fd`."""

    def __init__(self, workspace: str, folders: Collection[str], ids: Collection[str]) -> None:
        """`folders` are those that the layer serves, and `ids` the sets that were held back."""
        self._workspace, self._folders = workspace, folders
        store.follow(folders)
        self._sets = [s for s in store.summaries(strict=False) if s.id in ids and not s.interrupted]
        self._edits: dict[str, Edit] = {}  # by absolute path
        self._offered: list[tuple[str, str, list[str]]] = []  # a set's folder, root and files
        self._is_confirmed = False

    def offer(self, fd: int) -> None:
        with WorkspaceTree(fd) as layer:
            offered = safefs.open_file("offered", layer.top, os.O_WRONLY)
            with open(offered, "wb") as file:
                for summary in self._sets:
                    for row in self._rows(summary):
                        marshal.dump(row, file, 2)

    def confirm(self, fd: int) -> None:
        """Forget the offered edits that the supervisor did not adopt."""
        with WorkspaceTree(fd, unlocks=True) as layer:
            if self._is_confirmed:
                return
            adopted = set[str]()
            with contextlib.suppress(Vanished):
                adopted.update(os.fsdecode(layer.read("adopted", _MOST_LISTED)).split("\0"))
        self._edits = {path: edit for path, edit in self._edits.items() if path in adopted}
        self._is_confirmed = True

    def folders(self) -> set[str]:
        """The folders whose inherited changes are still stored only in an earlier set."""
        return {nearest(path, self._folders) for path in self._edits}

    def note_staged(self) -> None:
        """Update `record_staged` for the inherited files, which this sandbox's git may stage."""
        for folder, root, paths in self._offered:
            if seen := [path for path in paths if f"{root}/{path}" in self._edits]:
                with contextlib.suppress(OSError), store.locked(root):
                    record_staged(folder, root, seen)

    def is_untouched(self, folder: str, edit: Edit) -> bool:
        """Whether an inherited file is unwritten since, even with the same content."""
        given = self._edits.get(f"{folder}/{edit.path}")
        return given is not None and _as_written(given.new) == _as_written(edit.new)

    def covers(self, kept: PendingSet) -> bool:
        """Whether `kept` has just the changes that the earlier sets have for its folder."""
        folder = kept.summary.workspace
        theirs = {path: _outcome(e.new) for path, e in self._within(folder).items() if e.kind}
        return theirs == {f"{folder}/{e.path}": _outcome(e.new) for e in kept.edits if e.kind}

    def take_over(self, folder: str, *, is_whole: bool) -> None:
        """Call it after saving this sandbox's set. If that `is_whole`, it replaces earlier ones."""
        given = self._within(folder)
        self._edits = {path: edit for path, edit in self._edits.items() if path not in given}
        taken = {(path, _outcome(edit.new)) for path, edit in given.items()}
        for summary in self._sets if taken and is_whole else ():
            with contextlib.suppress(OSError, SandboxError), store.locked(summary.workspace):
                _drop(store.load(summary), taken)

    def _within(self, folder: str) -> dict[str, Edit]:
        return {p: edit for p, edit in self._edits.items() if nearest(p, self._folders) == folder}

    def _rows(self, summary: Summary) -> Iterator[_Row]:
        """Deletions from the inside out, and then what is new from the outside in."""
        root = summary.workspace
        with contextlib.suppress(OSError, SandboxError), store.locked(root):
            kept = store.load(summary)
            with kept.open_host() as host:
                wanted = [e for e in kept.edits if self._is_wanted(root, e)]
                stale = _staged_since(kept.folder, root, files_of(wanted))
                stale.update(above for path in list(stale) for above in parents(path))
                wanted = [edit for edit in wanted if edit.path not in stale]
                found = ((edit, host.look(edit.path)) for edit in wanted)
                due = [(edit, old) for edit, old in found if _is_based_on(host, edit, old)]
            self._edits |= {f"{root}/{edit.path}": edit for edit, _ in due}
            self._offered.append((kept.folder, root, files_of(edit for edit, _ in due)))
            for edit, old in reversed(due):
                if old and (not edit.new or is_folder(old) != is_folder(edit.new)):
                    yield os.fsencode(f"{root}/{edit.path}"), _stamp(old), "", 0, b"", 0
            for edit, old in due:
                if new := edit.new:
                    is_file = new.kind == FILE
                    data = kept.read(edit.path, new.size) if is_file else os.fsencode(new.content)
                    path = os.fsencode(f"{root}/{edit.path}")
                    yield path, _stamp(old), new.kind, new.mode, data, new.mtime_ns

    def _is_wanted(self, root: str, edit: Edit) -> bool:
        """Only the working tree is handed on: git's own settings and hooks wait for the user."""
        path = f"{root}/{edit.path}"
        if not (folder := nearest(path, self._folders)) or path in self._edits:
            return False
        if len(folder) > len(root) and folder != self._workspace:
            return False  # The policy now names that folder, so that writes reach the host.
        names = path[len(os.path.dirname(root)) :].lower().split("/")
        if edit.settings or any(name.endswith(".git") for name in names):
            return False
        is_git_folder = all(os.path.lexists(f"{root}/{name}") for name in ("HEAD", "objects"))
        is_git_folder = is_git_folder and not os.path.lexists(f"{root}/.git")
        return not (is_git_folder or edit.conflict or (edit.new and edit.new.size > MAX_FILE))


def files_of(edits: Iterable[Edit]) -> list[str]:
    return [e.path for e in edits if any(side and side.kind != FOLDER for side in (e.old, e.new))]


def _drop(kept: PendingSet, taken: Collection[tuple[str, object]]) -> None:
    """Remove the `taken` edits from an earlier set. The caller holds the lock."""
    root = kept.summary.workspace
    gone = {e.path for e in kept.edits if (f"{root}/{e.path}", _outcome(e.new)) in taken}
    gone -= {above for e in kept.edits if e.path not in gone for above in parents(e.path)}
    if gone and not kept.journal:
        kept.finish([edit for edit in kept.edits if edit.path in gone])
        if kept.summary.changes:
            store.drop_repeats(kept)


def _is_based_on(host: WorkspaceTree, edit: Edit, found: FileState | None) -> bool:
    old, new = edit.old, edit.new
    # Where only the mode differs, the index can't tell that git has put the old one back.
    if found and old and old.kind == FILE and old.content in ("", new and new.content):
        return found.stamp == old.stamp
    return host.holds(edit.path, found, old)


def _stamp(entry: FileState | None) -> _Stamp:
    return entry and (FOLDER if is_folder(entry) else (entry.inode, entry.ctime_ns))


def _outcome(entry: FileState | None) -> object:
    return entry and (FOLDER if is_folder(entry) else entry[:4])


def _as_written(entry: FileState | None) -> object:
    return _outcome(entry), entry and entry.kind == FILE and entry.mtime_ns


def record_staged(folder: str, root: str, paths: Collection[str]) -> None:
    """Record in a set's `folder` what git's index has for `paths`, which are relative to `root`.

    If the index later differs, git has moved on outside, as by a switch of branch. The held
    version would then look like an unrelated edit, so no later sandbox inherits it. The caller
    holds the lock.
    """
    before = _recorded(folder)
    if (now := before | staged_ids(root, paths)) != before:
        with open(f"{folder}/{_STAGED}.new", "w") as file:
            json.dump(now, file)
        os.replace(f"{folder}/{_STAGED}.new", f"{folder}/{_STAGED}")


def _staged_since(folder: str, root: str, paths: Collection[str]) -> set[str]:
    noted = _recorded(folder)
    return {path for path, now in staged_ids(root, paths).items() if noted.get(path, now) != now}


def _recorded(folder: str) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError), open(f"{folder}/{_STAGED}") as file:
        return dict(json.load(file))
    return {}
