"""`directories` and `scratch` for Windows, which can't work beneath a folder's descriptor.

So nothing here writes where a running sandbox can: folders are filled before it starts, and
removed after its end. A copy is never reviewed, only dropped.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import itertools
import os
import shutil
import stat
import threading
from collections.abc import Container, Iterable, Iterator
from typing import BinaryIO

from ringfence import state
from ringfence.backends.meter import ENTRY_COST, DiskUsage
from ringfence.errors import SandboxError
from ringfence.paths import within
from ringfence.plan.access import Access
from ringfence.platform import portable
from ringfence.policy import Policy, format_size

MAX_FILES = 500_000
MAX_BYTES = 8 << 30
_OTHER_WAYS = 'name a smaller folder, or use workspace_mode="read" or "write"'

_lease: BinaryIO | None = None
_guard = threading.Lock()
_serial = itertools.count()


def parent() -> str:
    """The folder that holds this process's scratch folders."""
    global _lease
    with _guard:
        if _lease is None:
            name = f"{portable.slashed(state.state_folder('scratch'))}/{os.urandom(6).hex()}"
            # Windows can't delete an open file, which tells `sweep` that this process is alive.
            _lease = open(f"{name}.lease", "xb")  # noqa: SIM115
            atexit.register(_leave, _lease, name)
        os.makedirs(folder := _lease.name.removesuffix(".lease"), exist_ok=True)
        return folder


def _leave(lease: BinaryIO, folder: str) -> None:
    lease.close()
    with contextlib.suppress(OSError):
        _remove(folder)
        os.unlink(lease.name)


def sweep() -> None:
    """Remove the scratch folders of callers that are gone."""
    top = state.state_folder("scratch")
    for name in {name.removesuffix(".lease") for name in os.listdir(top)}:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{top}/{name}.lease")
            _remove(f"{top}/{name}")


class Directories:
    """Makes a new folder in `parent`, with a copy of each overlay grant, so it may block."""

    def __init__(
        self, policy: Policy, access: Access, parent: str, beside: Directories | None = None
    ) -> None:
        if beside:
            portable.refuse_on_windows("elevate", "open a sandbox with the wider policy")
        self._access = access
        self.root = f"{parent}/{next(_serial)}"
        self.home, self.temp = f"{self.root}/home", f"{self.root}/tmp"
        overlays = [path for path, mode in access.grants if mode == "overlay"]
        self.copies = {path: f"{self.root}/copy{n}" for n, path in enumerate(overlays)}
        workspace = access.workspace
        self.cwd = self.copies.get(workspace, workspace) if workspace else f"{self.root}/workspace"
        try:
            for folder in (self.root, self.home, self.temp, *[self.cwd] * (not workspace)):
                os.mkdir(folder)
            omitted = {*access.withheld, *(grant.path for grant in access.grants)}
            for path, copy in self.copies.items():
                _copy(path, copy, omitted)
        except BaseException:
            self.remove()
            raise

    def disk_usage(self, written: list[str]) -> DiskUsage:
        """Measures what is added here and in the host's `written` paths."""
        tops = [path for path in written if not any(within(path, o) for o in {*written} - {path})]
        return _TotalUsage([self.root, *tops])

    def open_layer(self) -> None:
        """No changes are reviewed on Windows."""

    def remove(self) -> None:
        """Call it when no process of the box is left. What stays is swept with `parent`."""
        with contextlib.suppress(OSError):
            _remove(self.root)


class _TotalUsage(DiskUsage):
    """Measures disk use as the growth of the total, since a file's times can be forged here."""

    def __init__(self, folders: list[str]) -> None:
        super().__init__(folders, [])
        self._at_first = self._total()

    def _total(self) -> int:
        sizes = (found.st_size for top in self._folders for _, found in _walk(top, ()))
        return sum(max(size, ENTRY_COST) for size in sizes)

    def _count(self, nameless: Iterable[os.stat_result]) -> int:
        held = {(found.st_dev, found.st_ino): found.st_size for found in nameless}
        return max(0, self._total() + sum(held.values()) - self._at_first)

    def _read_level(self) -> int:
        level = 0
        for folder in self._disks.values():
            with contextlib.suppress(OSError):
                level += shutil.disk_usage(folder).used
        return level


def _verbatim(path: str) -> str:
    """The extended-length path, which reaches any name at any depth, such as "nul" or "a."."""
    return f"\\\\?\\{os.path.abspath(path)}" if path[1:2] == ":" else path


def _walk(top: str, skipped: Container[str]) -> Iterator[tuple[str, os.stat_result]]:
    """`top` and all in it but for `skipped`, each folder before its content, following no link."""
    pending = [(top, _verbatim(top))]
    while pending:
        name, path = pending.pop()
        with contextlib.suppress(FileNotFoundError):
            # Not the size in the listing, which lags while a file is open.
            yield path, (found := os.lstat(path))
            if _is_folder(found):
                inner = ((f"{name}/{each}", f"{path}{os.sep}{each}") for each in os.listdir(path))
                pending += (pair for pair in inner if pair[0] not in skipped)


def _is_folder(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) and not portable.is_link(found)


def _copy(source: str, target: str, omitted: Container[str]) -> None:
    """Links are left out, as making one takes a privilege."""
    path, size, start = source, 0, len(_verbatim(source))
    try:
        for count, (path, found) in enumerate(_walk(source, omitted)):
            if count > MAX_FILES or (size := size + found.st_size) > MAX_BYTES:
                raise OSError(errno.EFBIG, f"over {MAX_FILES:,} files or {format_size(MAX_BYTES)}")
            copy = _verbatim(target) + path[start:]
            if _is_folder(found):
                os.mkdir(copy)
            elif stat.S_ISREG(found.st_mode):
                with open(portable.open_unfollowed(path), "rb") as old, open(copy, "xb") as new:
                    shutil.copyfileobj(old, new)
                os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
    except OSError as error:
        raise SandboxError(
            f"workspace: this back end works on a copy, and could not copy "
            f"{source + path[start:]!r} ({error.strerror}); {_OTHER_WAYS}"
        ) from None


def _remove(top: str) -> None:
    for path, found in reversed(list(_walk(top, ()))):
        if not (found.st_mode & stat.S_IWRITE or portable.is_link(found)):
            os.chmod(path, found.st_mode | stat.S_IWRITE)
        (os.rmdir if _is_folder(found) else os.unlink)(path)
