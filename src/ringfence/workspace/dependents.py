"""Withholds the edits that would lose data if they were applied without a file that is left out.

A deletion may be half of a rename, a ref is useless without its objects, and `git stash` reverts
a file after saving it as an object. Files in scratch space count as left out, since they are
lost with the sandbox.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ringfence.errors import SandboxError
from ringfence.git.objects import blob_id
from ringfence.safefs.tree import FILE, FileState, Vanished, join
from ringfence.workspace.edits import GIT, Edit, hold, is_folder, parents
from ringfence.workspace.repositories import staged_ids
from ringfence.workspace.tree import WorkspaceTree

_HEAD = 4096  # two files that share this many first bytes may be copies
_MAX_VISITS, _MAX_SAMPLES = 1_000_000, 10_000
_MAX_HASHED = 64 << 20
# gzip, zip, xz, zstd, bzip2, 7z and lz4
_ARCHIVES = (b"\x1f\x8b", b"PK\3\4", b"\xfd7zXZ", b"(\xb5/\xfd", b"BZh", b"7z\xbc\xaf", b'\4"M\x18')
_TAR_MAGIC = slice(257, 262)
# A git folder, and the parts of it that are of no use without each other.
_GIT_STATE = re.compile(
    r"(.*?\.git)/(?:HEAD|index|shallow|refs|packed-refs|reftable|logs|objects|lfs|worktrees|modules)"
    r"(?:/|\Z)|((?:.*/)?\.git)\Z",
    re.DOTALL,
)
_BY_NAME = "so it is committed only by name"


class ScratchFile(NamedTuple):
    """A regular file in scratch space."""

    path: str  # inside the sandbox
    status: os.stat_result
    tree: WorkspaceTree
    name: str  # in the tree


ScratchFiles = Callable[[], Iterable[ScratchFile]]  # yields the files reported as lost work


class Missing:
    """Samples of the files that are left out, for recognising their originals on the host."""

    def __init__(self) -> None:
        self.heads: set[bytes] = set()
        self.sizes: set[int] = set()
        self.names: set[str] = set()
        self.may_hold_anything = False  # One is an archive, or could not be sampled.

    def add(self, path: str, size: int, head: bytes) -> None:
        self.heads.add(head[:_HEAD])
        self.sizes.add(size)
        self.names.add(os.path.basename(path))
        self.may_hold_anything |= head.startswith(_ARCHIVES) or head[_TAR_MAGIC] == b"ustar"

    def sample(self, layer: WorkspaceTree, paths: Iterable[str], inodes: set[int]) -> None:
        """Add the layer's files at and beneath `paths`, but for those with one of `inodes`."""
        try:
            for count, (path, found) in enumerate(_walk(layer, paths)):
                if stat.S_ISREG(found.st_mode) and found.st_size and found.st_ino not in inodes:
                    inodes.add(found.st_ino)
                    self.add(path, found.st_size, layer.read(path, _HEAD))
                if count > _MAX_VISITS or len(self.heads) > _MAX_SAMPLES:
                    self.may_hold_anything = True
                    break
        except SandboxError:
            self.may_hold_anything = True


def withhold(
    edits: list[Edit],
    left_out: dict[str, str],
    layer: WorkspaceTree | None,
    host: WorkspaceTree | None,
) -> list[Edit]:
    """`edits` without the paths in `left_out`. What depends on those is dropped or protected.

    The reason for each withheld edit is added to `left_out`.
    """
    if not left_out:
        return edits
    broken = {found[1] or found[2] for path in left_out if (found := _GIT_STATE.match(path))}
    kept = [
        edit
        for edit in edits
        if (edit.path not in left_out or is_folder(edit.new))
        and not (broken and not broken.isdisjoint((edit.path, *parents(edit.path))))
    ]
    losses = [e for e in kept if e.old and e.old.kind == FILE and e.old.size and not e.protected]
    reasons: dict[str, str] = {}
    if host and losses:
        for edit in _maybe_copied(losses, host, _sample(edits, kept, left_out, layer)):
            reasons[edit.path] = f"its old contents may be in a file that was left out, {_BY_NAME}"
        for edit in _saved_by_git(losses, edits, broken, host):
            reasons[edit.path] = f"git's copy of its old contents was left out, {_BY_NAME}"
    for folder in broken:
        left_out.setdefault(folder, "git needs a file in it that was left out")
    hold(kept, reasons)
    left_out.update(reasons)
    return kept


def withhold_moved_out(
    edits: list[Edit], scratch_files: ScratchFiles, layer: WorkspaceTree, host: WorkspaceTree
) -> dict[str, str]:
    """Protect the edits whose old contents may be only in scratch space, and give the reasons.

    What the host's git has staged or committed is safe there, since a commit removes no object.
    """
    gone = {edit.path for edit in edits if edit.old and not edit.new}
    losses = [
        edit
        for edit in edits
        if edit.old and edit.old.kind == FILE and edit.old.size and not edit.protected
        # Git rewrites its own files all the time, and any clone has copies of them.
        if not (state := _GIT_STATE.match(edit.path)) or (state[1] or state[2]) in gone
    ]
    work = _sample_scratch(scratch_files() if losses else ())
    if not (work.heads or work.may_hold_anything):
        return {}
    ids = staged_ids(host.root, [edit.path for edit in losses])
    unsaved = [e for e in losses if not (ids.get(e.path) and ids[e.path] in _blob_ids(e, host))]
    copied = _maybe_copied(unsaved, host, work)
    reason = f"its old contents may be in scratch space, which is lost, {_BY_NAME}"
    reasons = {edit.path: reason for edit in _without_renames(copied, edits, layer, host)}
    hold(edits, reasons)
    return reasons


def _sample_scratch(scratch_files: Iterable[ScratchFile]) -> Missing:
    work = Missing()
    try:
        for file in scratch_files:
            if file.status.st_size:
                is_full = len(work.heads) > _MAX_SAMPLES
                with contextlib.suppress(Vanished):
                    head = b"" if is_full else file.tree.read(file.name, _HEAD)
                    work.add(file.path, file.status.st_size, head)
    except SandboxError:
        work.may_hold_anything = True
    work.may_hold_anything |= len(work.heads) > _MAX_SAMPLES
    return work


def _without_renames(
    losses: list[Edit], edits: list[Edit], layer: WorkspaceTree, host: WorkspaceTree
) -> list[Edit]:
    """Those of `losses` whose old contents no other edit brings back."""

    def contents(tree: WorkspaceTree, path: str, entry: FileState) -> str | None:
        with contextlib.suppress(SandboxError):
            return tree.identify(path, entry).content if entry.size <= _MAX_HASHED else None
        return None

    sizes = {edit.old.size for edit in losses if edit.old}
    brought = {
        (e.new.size, contents(layer, e.path, e.new) or "")
        for e in edits
        if e.new and e.new.kind == FILE and e.new.size in sizes and not e.protected
    }
    sizes = {size for size, _ in brought}
    return [
        e
        for e in losses
        if e.old
        and not (e.old.size in sizes and (e.old.size, contents(host, e.path, e.old)) in brought)
    ]


def _sample(
    edits: list[Edit], kept: list[Edit], left_out: Iterable[str], layer: WorkspaceTree | None
) -> Missing:
    missing, paths = Missing(), {path for path in left_out if not _GIT_STATE.match(path)}
    for edit in edits:
        if edit.path in paths and edit.data is not None:
            missing.add(edit.path, len(edit.data), edit.data)
    if layer:
        # A hard link to a file that is kept holds no data of its own.
        missing.sample(layer, paths, {edit.new.inode for edit in kept if edit.new})
    return missing


def _walk(layer: WorkspaceTree, paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    statuses = ((path, layer.status(path)) for path in paths)
    pending = [("" if path == "." else path, s[1]) for path, s in statuses if s]
    while pending:
        path, found = pending.pop()
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            below = itertools.islice(layer.statuses(path), _MAX_VISITS + 1)
            pending += [(join(path, name), status) for name, status in below]


def _maybe_copied(losses: list[Edit], host: WorkspaceTree, missing: Missing) -> list[Edit]:
    """The edits that drop a file which the sandbox may have moved or copied to a missing one."""
    copied, is_joined, heads = [], False, sorted(missing.heads)
    for edit in losses:
        assert edit.old
        is_renamed = not edit.new and os.path.basename(edit.path) in missing.names
        if (
            _begins_alike(edit, host, heads)
            or is_renamed
            or (edit.old.size >= _HEAD and edit.old.size in missing.sizes)
        ):
            copied.append(edit)
            # After `cat a b > c`, the missing file holds other deleted files too.
            is_joined |= not edit.new and edit.old.size not in missing.sizes
    if is_joined or missing.may_hold_anything:
        copied += (edit for edit in losses if not edit.new)
    return copied


def _begins_alike(edit: Edit, host: WorkspaceTree, heads: list[bytes]) -> bool:
    """Whether one of the sorted `heads` may start with the host's file."""
    try:
        at = bisect.bisect_left(heads, head := host.read(edit.path, _HEAD))
    except SandboxError:
        return True
    return at < len(heads) and heads[at].startswith(head)


def _saved_by_git(
    losses: list[Edit], edits: list[Edit], broken: set[str], host: WorkspaceTree
) -> list[Edit]:
    """The edits that drop contents which git may have put into one of the `broken` folders."""
    saved: list[Edit] = []
    for folder in (each for each in broken if os.path.basename(each) == GIT):
        top, start = folder.removesuffix(GIT), len(folder) + 1
        new = {e.path[start:] for e in edits if e.new and e.path.startswith(f"{folder}/")}
        is_unknown = not new or "refs/stash" in new or any(n.endswith(".pack") for n in new)
        saved += (
            edit
            for edit in losses
            if edit.path.startswith(top) and (is_unknown or _is_among(new, edit, host))
        )
    return saved


def _is_among(objects: set[str], edit: Edit, host: WorkspaceTree) -> bool:
    """Whether one of the loose `objects` may be the host's file at the edit's path."""
    ids = _blob_ids(edit, host)
    return not ids or any(f"objects/{each[:2]}/{each[2:]}" in objects for each in ids)


def _blob_ids(edit: Edit, host: WorkspaceTree) -> list[str]:
    """Git's two possible ids for the host's file at the edit's path, if it can be read."""
    assert edit.old
    if edit.old.size > _MAX_HASHED:
        return []
    try:
        data = host.read(edit.path, edit.old.size)
    except SandboxError:
        return []
    return [blob_id(data, algorithm).hex() for algorithm in ("sha1", "sha256")]
