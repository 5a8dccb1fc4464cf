"""Opens, walks and removes by path, for file jobs, in bounded memory and entering no link.

File jobs run inside the sandbox, so a link that is swapped in midway leads only to what the
sandbox can reach anyway. Host code must use the descriptor calls of `safefs` instead. The wasm
back end runs these on the host with this module's `os` replaced, so every file call goes through
`os`.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Container, Iterator

from ringfence import safefs
from ringfence.linux import proc

_NAME_COST = 64  # what Python spends on a name besides its letters
_KEEP_ALIVE_EVERY = 2000  # entries

spared: dict[str, bool] = {}
"""Set for a job on a copied workspace: paths to treat as mounts, and whether each is hidden."""
mountinfo = b""
"""The host kernel's list of the sandbox's mounts, if the guest's kernel doesn't know them all."""


class Names:
    """Bounds the memory for names that a file job holds, as it is outside the memory limit."""

    def __init__(self) -> None:
        self._held = self._steps = 0

    def take(self, folder: str) -> list[bytes]:
        """The names in `folder`, in reverse order. Pass each to `give_back` when it is done
        with.
        """
        names = []
        with os.scandir(os.fsencode(folder)) as entries:
            for entry in entries:
                self._held += len(entry.name) + _NAME_COST
                if self._held > safefs.MAX_LISTING:
                    raise OSError(errno.E2BIG, safefs.TOO_MANY, folder)
                names.append(entry.name)
        names.sort(reverse=True)
        return names

    def give_back(self, name: bytes) -> str:
        self._held -= len(name) + _NAME_COST
        return os.fsdecode(name)

    def step(self) -> None:
        """Count an entry, and now and then write a byte, since the host gives up on a silent
        job.
        """
        self._steps += 1
        if not self._steps % _KEEP_ALIVE_EVERY:
            os.write(1, b".")


class Mounts:
    """The mount points at and beneath `top`, by their names relative to it."""

    def __init__(self, top: str) -> None:
        # the mount points and the folders above, which can't be removed
        self.held: set[str] = set()
        self.foreign: set[str] = set()  # read-only, or not the workspace's own files
        self.hidden: set[str] = set()
        for name, is_hidden in spared.items():
            self.foreign.add(name)
            self.hidden.update([name] * is_hidden)
            self._hold(name)
        real, table = os.path.realpath(top), _mount_table()
        around = max((path for path in table if f"{real}/".startswith(f"{path}/")), default=None)
        if around is None:
            return
        device, root, read_only, _ = table[around]
        for path, mount in table.items():
            if not f"{path}/".startswith(f"{real}/"):
                continue
            name = path[len(real) + 1 :]
            if mount[:3] != (device, root + path[len(around) :], read_only):
                self.foreign.add(name)
                if mount[2] and mount[3] == "tmpfs" and _shows_nothing(path):
                    self.hidden.add(name)
            self._hold(name)

    def _hold(self, name: str) -> None:
        while name not in self.held:
            self.held.add(name)
            name = os.path.dirname(name)


def _mount_table() -> dict[str, tuple[bytes, str, bool, str]]:
    """By mount point: device, root, whether read-only, and type. The path "/" is written ""."""
    try:
        mounts = proc.mounts(mountinfo or proc.mountinfo())
    except OSError:
        return {}  # A back end with no mounts has no table of them.
    return {
        each.point.rstrip("/"): (
            each.device,
            each.root.rstrip("/"),
            each.read_only,
            each.filesystem,
        )
        for each in mounts
    }


def _shows_nothing(path: str) -> bool:
    try:
        if not os.path.isdir(path):
            return not os.access(path, os.R_OK)
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except OSError:
        return True


def open_regular(name: str, flags: int, *, follow: bool = True) -> int:
    """Open a regular file, and refuse anything else without blocking."""
    flags |= os.O_NONBLOCK | os.O_NOCTTY | (0 if follow else os.O_NOFOLLOW)
    try:
        fd = os.open(name, flags, 0o666)
    except OSError as error:
        if error.errno == errno.ENXIO:  # What a socket, or a FIFO with no reader, answers.
            raise OSError(errno.EINVAL, safefs.NOT_REGULAR, name) from None
        raise
    mode = os.fstat(fd).st_mode
    if stat.S_ISREG(mode):
        return fd
    os.close(fd)
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "", name)
    raise OSError(errno.EINVAL, safefs.NOT_REGULAR, name)


def beneath(top: str, name: str) -> str:
    return name if top == "." and name else os.path.join(top, name) if name else top


def walk(top: str, names: Names, skipped: Container[str]) -> Iterator[tuple[str, os.stat_result]]:
    """All that is in the folder `top`, by relative name, sorted, each folder before its content.

    A folder is entered after it is yielded, unless it is in `skipped` by then.
    """
    stack, count = [("", names.take(top))], 0
    while stack:
        folder, left = stack[-1]
        if not left:
            stack.pop()
            continue
        name = os.path.join(folder, names.give_back(left.pop()))
        path = beneath(top, name)
        count += 1
        if count > safefs.MAX_ENTRIES:
            raise OSError(errno.E2BIG, safefs.TOO_MANY, top)
        if len(stack) > safefs.MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, safefs.TOO_DEEP, path)
        try:
            found = os.lstat(path)
            yield name, found
            if stat.S_ISDIR(found.st_mode) and name not in skipped:
                stack.append((name, names.take(path)))
        except FileNotFoundError:
            pass  # The sandbox goes on running meanwhile.


def unlock(path: str, found: os.stat_result, bits: int) -> bool:
    """Give the owner `bits`. True if that changed the mode."""
    if found.st_mode & bits == bits:
        return False
    try:
        os.chmod(path, found.st_mode & 0o777 | bits)
    except OSError:
        return False
    return True


def remove(top: str, names: Names, mounts: Mounts | None = None) -> None:
    """Remove a file, link or tree. With `mounts`, relative to the cwd, leave those in place."""
    stack: list[tuple[str, list[bytes]]] = []
    path = top
    while True:
        names.step()
        if not (mounts and path in mounts.foreign):
            found = os.lstat(path)
            if stat.S_ISDIR(found.st_mode):
                unlock(path, found, 0o700)
                stack.append((path, names.take(path)))
            else:
                os.unlink(path)
        while stack and not stack[-1][1]:
            folder, _ = stack.pop()
            if not (mounts and folder in mounts.held):
                os.rmdir(folder)
        if not stack:
            return
        path = os.path.join(stack[-1][0], names.give_back(stack[-1][1].pop()))
