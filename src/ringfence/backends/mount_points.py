"""The mount points that a second box makes in folders that it shares, and must take away again."""

import contextlib
import os
import stat
from collections.abc import Iterable

from ringfence.linux import calls
from ringfence.linux.mounts import Mount
from ringfence.paths import within


class MountPoints:
    def __init__(self, scratch: int, shared: dict[str, str], mounts: Iterable[Mount]) -> None:
        """Notes which of them aren't there yet. `shared` gives each target's name in `scratch`."""
        self._scratch = os.dup(scratch)
        self._paths: set[str] = set()
        for step in mounts:
            for target, name in shared.items():
                if step.ours and within(step.target, target):
                    path = name + step.target[len(target) :]
                    while path != name and not os.access(
                        path, os.F_OK, dir_fd=scratch, follow_symlinks=False
                    ):
                        self._paths.add(path)
                        path = os.path.dirname(path)

    def erase(self) -> None:
        """What a program has put in or beside them stays. The folders are hostile."""
        scratch, self._scratch = self._scratch, -1
        if scratch < 0:
            return
        for path in sorted(self._paths, reverse=True):
            with contextlib.suppress(OSError):
                above, name = os.path.split(path)
                folder = calls.locate(scratch, above)
                try:
                    found = os.lstat(name, dir_fd=folder)
                    if stat.S_ISDIR(found.st_mode):
                        os.rmdir(name, dir_fd=folder)
                    elif stat.S_ISLNK(found.st_mode) or not found.st_size:
                        os.unlink(name, dir_fd=folder)
                finally:
                    os.close(folder)
        os.close(scratch)
