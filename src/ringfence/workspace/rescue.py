"""Reads the files in a sandbox's scratch space, and saves those moved there from the host.

A file that a program moves out of a directly written folder is gone from the host, so scratch
space has the only copy. `Rescue` puts it in a tar archive in the state folder, where no program
of the user's will execute it. An archive stays until the user deletes it.

Scratch space is hostile: no link is followed, and the work is bounded. Every call may block.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import tarfile
import time
from collections.abc import Iterable, Iterator

from ringfence import state
from ringfence.errors import RingfenceError, SandboxError
from ringfence.paths import nearest
from ringfence.policy import format_size
from ringfence.result import Denial
from ringfence.safefs.durable import sync_folder
from ringfence.safefs.tree import Vanished, join
from ringfence.workspace.dependents import ScratchFile
from ringfence.workspace.tree import WorkspaceTree

MAX_BYTES = 256 << 20  # of one archive
MAX_TOTAL_BYTES, MAX_ARCHIVES = 1 << 30, 1000
MAX_FILES = 100_000  # in a sandbox's life
_OVERHEAD = 4096  # for a file's headers, besides its name

_MOVED = "it was moved into the sandbox's scratch space, which is lost when the sandbox ends; "
MAX_VISITS = 500_000  # names, in one search
MAX_DEPTH = 128


class Rescue:
    """Saves each version of a moved file once. For one thread at a time."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int, int]] = set()

    def save(self, tops: dict[str, int], moved: set[str]) -> list[Denial]:
        """Save the new files at and beneath `moved`, and name them. Closes `tops`."""
        problems: dict[str, str] = {}  # by moved path; empty if all of it is saved
        with contextlib.closing(_Archive()) as archive:
            try:
                for file in self._new(scratch_files(tops, sorted(moved))):
                    path = nearest(file.path, moved)
                    problems[path] = archive.add(file) or problems.get(path, "")
                archive.sync()
            except (OSError, RingfenceError) as error:
                problems = dict.fromkeys(problems or moved, str(error))
        return [
            Denial("write", path, _MOVED + _outcome(archive.path, problem))
            for path, problem in sorted(problems.items(), key=lambda item: (not item[1], item[0]))
        ]

    def _new(self, found: Iterable[ScratchFile]) -> Iterable[ScratchFile]:
        for file in found:
            stamp = hash(file.path), file.status.st_ctime_ns, file.status.st_size
            if stamp not in self._seen:
                if len(self._seen) >= MAX_FILES:
                    raise SandboxError(f"over {MAX_FILES:,} files were moved")
                self._seen.add(stamp)
                yield file


def _outcome(archive: str, problem: str) -> str:
    if not problem:
        return f"a copy is in {archive}"
    return f"it could not all be saved: {problem}" + f"; the rest is in {archive}" * bool(archive)


class _Archive:
    """A tar archive in the state folder, created when the first member is added."""

    def __init__(self) -> None:
        self.path = ""
        self._tar: tarfile.TarFile | None = None
        self._bytes_left: int | None = None
        self._stack = contextlib.ExitStack()

    def add(self, file: ScratchFile) -> str:
        """Returns why the file is not added, if it isn't."""
        if self._bytes_left is None:
            self._bytes_left = _space_in(state.state_folder("moved"))
        member = tarfile.TarInfo(file.path.lstrip("/"))
        with contextlib.suppress(Vanished), file.tree.file(file.name) as (fd, entry):
            cost = entry.size + _OVERHEAD + len(os.fsencode(member.name))
            if cost > self._bytes_left:
                return (
                    f"{state.state_folder('moved')} takes {format_size(MAX_BYTES)} at a time, and "
                    f"holds {MAX_ARCHIVES} archives or {format_size(MAX_TOTAL_BYTES)}"
                )
            self._bytes_left -= cost
            member.size, member.mode = entry.size, entry.mode
            member.mtime = entry.mtime_ns // 10**9
            with open(fd, "rb", closefd=False) as source:
                (self._tar or self._create()).addfile(member, source)
        return ""

    def sync(self) -> None:
        if self._tar:
            self._tar.close()
            self._file.flush()
            os.fsync(self._file.fileno())
            sync_folder(os.path.dirname(self.path))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `sync` has already reported the error.
            self._stack.close()

    def _create(self) -> tarfile.TarFile:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}.tar"
        path = f"{state.state_folder('moved')}/{name}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._file = self._stack.enter_context(open(fd, "wb"))  # noqa: SIM115
        self.path, self._tar = path, tarfile.TarFile(fileobj=self._file, mode="w")
        return self._tar


def _space_in(folder: str) -> int:
    with os.scandir(folder) as entries:
        sizes = [entry.stat(follow_symlinks=False).st_size for entry in entries]
    return min(MAX_BYTES, MAX_TOTAL_BYTES - sum(sizes)) if len(sizes) < MAX_ARCHIVES else 0


def scratch_files(tops: dict[str, int], starts: Iterable[str]) -> Iterator[ScratchFile]:
    """The regular files at and beneath `starts`, in the scratch folders `tops`, which it closes.

    Raises `SandboxError` if other files may have been missed.
    """
    with contextlib.ExitStack() as stack:
        trees = {
            top: stack.enter_context(WorkspaceTree(fd, unlocks=True)) for top, fd in tops.items()
        }
        visits = itertools.count()
        for start in starts:
            if top := nearest(start, tops):
                yield from _beneath(trees[top], top, start[len(top) + 1 :], visits)


def _beneath(
    tree: WorkspaceTree, top: str, start: str, visits: Iterator[int]
) -> Iterator[ScratchFile]:
    first = tree.status(start or ".")
    pending = [(start, first[1])] if first else []
    while pending:
        path, found = pending.pop()
        if stat.S_ISREG(found.st_mode):
            yield ScratchFile(f"{top}/{path}", found, tree, path)
        if not stat.S_ISDIR(found.st_mode):
            continue
        with contextlib.suppress(Vanished):
            for name, status in tree.statuses(path):
                if next(visits) >= MAX_VISITS or path.count("/") >= MAX_DEPTH:
                    raise SandboxError("there are too many files in scratch space")
                pending.append((join(path, name), status))
