"""Opens the files of a copy whatever their modes, by changing those for a while.

Unlike `opener`, it needs no user namespace, which the hosts that work on a copy often refuse.
"""

import contextlib
import os
import stat
import sys


class Keys:
    """A file is locked again as soon as it is open, and a folder on `close`."""

    def __init__(self) -> None:
        self.modes: dict[int, int] = {}
        """By inode, the real modes of the folders that are unlocked."""
        self._undo = contextlib.ExitStack()

    def open(self, folder: int, name: str, flags: int) -> int:
        if sys.platform == "linux":  # Elsewhere, it had to be unlocked to be opened.
            self._unlock(os.dup(folder), self._undo)
        with contextlib.suppress(PermissionError):
            return os.open(name, flags, dir_fd=folder)
        with contextlib.ExitStack() as soon:
            if sys.platform == "linux":
                self._unlock(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder), soon)
            else:
                found = os.lstat(name, dir_fd=folder)
                self._grant(found, name, os.dup(folder), soon)
            return os.open(name, flags, dir_fd=folder)

    def close(self) -> None:
        self._undo.close()

    def _unlock(self, fd: int, soon: contextlib.ExitStack) -> None:
        self._grant(os.fstat(fd), "", fd, soon)

    def _grant(self, found: os.stat_result, name: str, fd: int, soon: contextlib.ExitStack) -> None:
        """Let us into `name` in the folder `fd`, or with no name into `fd`. It takes `fd` over."""
        is_folder, mode = stat.S_ISDIR(found.st_mode), found.st_mode & 0o777
        wanted = mode | (0o500 if is_folder else 0o400)
        undo = self._undo if is_folder else soon
        if wanted == mode or not (is_folder or stat.S_ISREG(found.st_mode)):
            return os.close(fd)
        undo.callback(os.close, fd)
        _chmod(fd, name, wanted)
        undo.callback(_chmod, fd, name, mode)
        if is_folder:
            self.modes[found.st_ino] = mode


def _chmod(fd: int, name: str, mode: int) -> None:
    """Neither way follows a link that the sandbox puts there meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        if name:
            os.chmod(name, mode, dir_fd=fd, follow_symlinks=False)
        else:
            os.chmod(f"/proc/self/fd/{fd}", mode)
