"""Reports work that a program left in scratch space where it looks like the host's own folder.

With a project in `~`, `../feat` is in the sandbox's scratch home: the write succeeds, and is gone
when the sandbox ends. So after each run the host lists the scratch folders that are above a granted
path. Their contents are hostile: only names are read, no link is followed, and the work is bounded.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator

from ringfence.backends.access import home_folder
from ringfence.backends.base import Box
from ringfence.paths import nearest, within
from ringfence.policy import Policy
from ringfence.result import Denial

MAX_REPORTED = 20  # paths, in a sandbox's life
MAX_LISTED = 1000  # names, of one folder
MAX_SEARCHED = 2000  # names beneath new folders, after one run

_TEMP_FOLDERS = ("/tmp", "/dev/shm")
_CACHE = re.compile(r"__pycache__|(.*[-_.])?caches?", re.IGNORECASE)
# What tools make in a home folder by themselves, besides dot entries.
_TOOLS_OWN = frozenset({"go", "nltk_data", "scikit_learn_data", "seaborn-data", "snap"})
_TEMP_NAME = re.compile(
    r"\.|te?mp|(pytest-of|pip|npm|yarn|uv|tsx|go-build|hsperfdata|cargo-install|rustc)[-_\d]|jest"
    r"|.*([-_.](?=\w*([A-Z]|\d[a-z]))\w{6,}|\d{6})$"  # as mkdtemp ends one
)


class LostWrites:
    """Call it with the loop's lock held, and before the box is released."""

    def __init__(self, box: Box, policy: Policy) -> None:
        self._box, self._home = box, os.path.realpath(home_folder())
        written = [*filter(None, [policy.workspace]), *policy.write]
        self._beside_work = {os.path.dirname(os.path.realpath(path)) for path in written}
        self._granted = {os.path.realpath(path) for path in (*written, *policy.read)}
        self._folders = {self._home} if written else set()
        for path in self._granted:
            while (path := os.path.dirname(path)) != os.path.dirname(path):
                if path in self._beside_work or not self._is_in_dot_folder(path):
                    self._folders.add(path)
        self._known = {path for path, _, _ in self._entries()}  # mount points, mostly
        self._reports_left = MAX_REPORTED
        self._names_left = 0

    def after_run(self) -> list[Denial]:
        found = []
        self._names_left = MAX_SEARCHED
        for path, folder, entry in self._entries():
            if (
                self._reports_left
                and path not in self._known
                and self._is_work(path, folder, entry)
            ):
                self._known.add(path)
                self._reports_left -= 1
                found.append(_denial(path))
        return sorted(found, key=lambda denial: denial.target)

    def _is_in_dot_folder(self, path: str) -> bool:
        return path.startswith(f"{self._home}/.")

    def _entries(self) -> Iterator[tuple[str, int, os.DirEntry[str]]]:
        """Those of the watched folders, each with its path inside and its folder's descriptor."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            tops = self._box.open_scratch()
            for fd in tops.values():
                stack.callback(os.close, fd)
            for path in self._folders:
                top = nearest(path, tops)
                if not top or within(nearest(path, self._granted) or "/", top):
                    continue  # It isn't scratch space.
                with contextlib.suppress(OSError), _opened(tops[top], path[len(top) :]) as fd:
                    yield from ((f"{path}/{entry.name}", fd, entry) for entry in _list(fd))

    def _is_work(self, path: str, folder: int, entry: os.DirEntry[str]) -> bool:
        above, name = os.path.split(path)
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder and name[0] != "." and _is_linked_worktree(folder, name):
            return True
        if _CACHE.fullmatch(name) or (is_folder and _has(folder, name, "CACHEDIR.TAG")):
            return False
        if above == self._home:
            counts = name[0] != "." and name not in _TOOLS_OWN
        elif above in _TEMP_FOLDERS or self._is_in_dot_folder(above):
            # Every tool writes in these, so only a named folder right beside the work counts.
            counts = is_folder and above in self._beside_work and not _TEMP_NAME.match(name)
        else:
            counts = True
        if counts and is_folder:
            return self._holds_a_file(folder, name)
        return counts and entry.is_file(follow_symlinks=False)

    def _holds_a_file(self, folder: int, name: str) -> bool:
        """True too if that can't be told."""
        pending = [name]
        for path in pending:
            self._names_left -= path.count("/")  # Each level is opened again.
            if self._names_left <= 0:
                return True
            try:
                with _opened(folder, path) as fd:
                    for entry in _list(fd):
                        self._names_left -= 1
                        if entry.is_file(follow_symlinks=False):
                            return True
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{path}/{entry.name}")
            except OSError as error:
                return not isinstance(error, FileNotFoundError)
        return False


@contextlib.contextmanager
def _opened(top: int, path: str) -> Iterator[int]:
    fd = os.dup(top)
    try:
        for name in (*filter(None, path.split("/")), "."):
            above, fd = fd, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


def _list(fd: int) -> list[os.DirEntry[str]]:
    with os.scandir(fd) as scan:
        return list(itertools.islice(scan, MAX_LISTED))


def _has(folder: int, name: str, path: str) -> bool:
    above, last = os.path.split(f"{name}/{path}")
    with contextlib.suppress(OSError), _opened(folder, above) as fd:
        os.lstat(last, dir_fd=fd)
        return True
    return False


def _is_linked_worktree(folder: int, name: str) -> bool:
    """A clone, which tools make in temp folders, has a folder at `.git`."""
    return _has(folder, name, ".git") and not _has(folder, name, ".git/HEAD")


def _denial(path: str) -> Denial:
    flag = f"--write {shlex.quote(path) if path.isprintable() else '…'}"
    fix = (
        "it is in the sandbox's scratch space, and is lost when the sandbox ends; write it inside "
        f"the workspace, or make it on the host first and add it to write ({flag})"
    )
    return Denial("write", path, fix)
