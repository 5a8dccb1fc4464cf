"""Finds the host's git folders, reads files in them, and runs read-only commands of its git."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.git import index
from ringfence.paths import within
from ringfence.safefs.tree import FILE, FileState, Vanished, join
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.tree import WorkspaceTree

Read = Callable[[str, int], bytes]  # a file's bytes, by its path and size

_GIT_TIMEOUT = 10  # seconds
_MAX_POINTER = 8192
_ENTRIES = frozenset("objects lfs annex shallow info refs packed-refs reftable logs head".split())


class Repositories:
    """The git folders in the host's workspace: `.git`, submodules', nested and bare ones."""

    def __init__(self, host: WorkspaceTree) -> None:
        self._host = host
        self._known: dict[str, bool] = {}

    def split(self, path: str) -> tuple[str, str] | None:
        """For a path among a repository's objects and refs, its git folder and the rest."""
        names = path.split("/")
        for at, name in enumerate(names):
            if name.lower() in _ENTRIES:
                # A linked worktree keeps its HEAD in the main one's git folder.
                for top in (at, at - 2) if at > 1 and names[at - 2] == "worktrees" else (at,):
                    if self._is_git_folder(folder := "/".join(names[:top])):
                        return folder, "/".join(names[top:])
        return None

    def group(self, edits: list[Edit]) -> dict[str, dict[str, Edit]]:
        """Those edits, by git folder and then by the rest of the path."""
        groups: dict[str, dict[str, Edit]] = {}
        for edit in edits:
            if found := self.split(edit.path):
                groups.setdefault(found[0], {})[found[1]] = edit
        return groups

    def _is_git_folder(self, folder: str) -> bool:
        if folder not in self._known:
            look = self._host.look
            self._known[folder] = bool(look(join(folder, "objects"))) and (
                folder.rpartition("/")[2] == ".git"
                or bool(look(join(folder, "HEAD")) and look(join(folder, "refs")))
            )
        return self._known[folder]


def contents(path: str, entry: FileState | None, read: Read, most: int) -> bytes | None:
    """Empty where there is no file. None for a link, or a file unreadable or over `most` bytes."""
    if entry is None or is_folder(entry):
        return b""
    try:
        return read(path, entry.size) if entry.kind == FILE and entry.size <= most else None
    except Vanished:
        raise
    except SandboxError:
        return None


def read_file(path: str, most: int, *, follow: bool = False) -> bytes | None:
    """As `contents`, by a path on the host. An earlier sandbox may have left anything there."""
    try:
        fd = os.open(path, safefs.FILE & ~safefs.NO_LINK if follow else safefs.FILE)
    except OSError as error:
        return b"" if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) else None
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            return b""
        with open(fd, "rb", closefd=False) as file:
            return file.read(most) if found.st_size <= most else None
    finally:
        os.close(fd)


def git_folders(top: str) -> tuple[str, str] | None:
    """If the host's `top` is a work tree: its git folder, and the one that it shares, if any."""

    def named_in(path: str) -> str:
        return os.fsdecode(read_file(path, _MAX_POINTER) or b"").replace("\0", "").strip()

    own = os.path.join(top, ".git")
    if (pointer := named_in(own)).startswith("gitdir:"):
        own = os.path.join(top, pointer.removeprefix("gitdir:").strip())
    if not os.path.lexists(f"{own}/HEAD"):
        return None
    return own, os.path.join(own, named_in(f"{own}/commondir"))


def ask_git(
    root: str, arguments: Sequence[str], env: Mapping[str, str], stdin: bytes = b""
) -> bytes | None:
    """Run git, and return its output if it succeeds. A `git` beneath `root` is never run."""
    outside = (
        entry
        for entry in os.get_exec_path()
        if os.path.isabs(entry) and not within(os.path.realpath(entry), root)
    )
    if not (git := shutil.which("git", path=os.pathsep.join(outside))):
        return None
    try:
        return subprocess.run(
            [git, *arguments],
            cwd="/",
            env=env,
            input=stdin,
            capture_output=True,
            timeout=_GIT_TIMEOUT,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def staged_ids(root: str, paths: Collection[str]) -> dict[str, str]:
    """The id that is staged for each path, or "". It is empty if there is no index to read."""
    for top in filter(None, (root, *parents(root))):
        if found := git_folders(top):
            names = {path: os.fsencode(f"{root}/{path}"[len(top) + 1 :]) for path in paths}
            with contextlib.suppress(OSError, ValueError):
                status = os.lstat(file := f"{found[0]}/index")
                stamp = status.st_ino, status.st_ctime_ns
                read = _read_index(file, stamp, frozenset(names.values()))
                return {path: read.get(name, "") for path, name in names.items()}
            break
    return {}


@functools.lru_cache(maxsize=4)
def _read_index(path: str, stamp: object, names: frozenset[bytes]) -> dict[bytes, str]:
    entries, _ = index.staged(read_file(path, index.MAX_SIZE) or b"", names)
    return {name: entry.id.hex() for name, entry in entries.items()}
