"""One box's folders on the host, and the preopens that show them to its programs."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import stat
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringfence.backends import portable_directories
from ringfence.backends.wasm.messages import Mount
from ringfence.backends.wasm.path_rules import GrantedPath, GrantedPaths
from ringfence.errors import PolicyError
from ringfence.plan.access import Access, home_folder
from ringfence.platform.portable import inner_path
from ringfence.policy import Policy, format_size

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica

TEMP, WORKSPACE = "/tmp", "/workspace"
MAX_COPIED = 1 << 30  # bytes of a file that is granted on its own
_SOURCE = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Preopens:
    """One box's preopened folders. Making them may block, to copy. With `beside`, they are that
    box's.
    """

    def __init__(
        self, policy: Policy, access: Access, opened: GrantedPaths, beside: Preopens | None
    ) -> None:
        self._directories: portable_directories.Directories = portable_directories.Directories(
            policy, access, portable_directories.parent(), beside._directories if beside else None
        )
        directories, self._disk = self._directories, policy.disk
        self.cwd = inner_path(access.workspace) if access.workspace else WORKSPACE
        self.home = inner_path(home_folder())
        self._lent: list[str] = []  # copies in folders that outlast this box
        writable = not policy.read_only
        mounts = {self.home: Mount(directories.home, self.home, writable)}
        mounts[TEMP] = Mount(directories.temp, TEMP, True)
        if not access.workspace:
            mounts[WORKSPACE] = Mount(directories.cwd, WORKSPACE, writable, seeded=True)
        for host, name, mode, identity in opened.folders:
            if mode == "overlay":
                mounts[name] = Mount(directories.copies[host], name, writable, seeded=True)
            else:
                mounts[name] = Mount(host, name, mode == "write", identity=identity)
        try:
            for place in opened.files:
                self._copy_in(place, mounts, is_shared=beside is not None)
            written = {place.host for place in opened.folders if place.mode == "write"}
            self._usage = directories.disk_usage(sorted(written)) if policy.disk else None
        except BaseException:
            self.remove()
            raise
        self.mounts = list(mounts.values())

    def _copy_in(self, place: GrantedPath, mounts: dict[str, Mount], *, is_shared: bool) -> None:
        parent, name = posixpath.split(place.inside)
        if parent not in mounts:
            # Beside the box's folders, where it doesn't count toward `disk`.
            os.makedirs(folder := os.path.join(self._shelf, str(len(mounts))))
            mounts[parent] = Mount(folder, parent, False)
        with open(os.open(place.host, _SOURCE), "rb") as source:
            found = os.fstat(source.fileno())
            if (found.st_dev, found.st_ino) != place.identity or not stat.S_ISREG(found.st_mode):
                raise OSError(f"{place.host!r} was replaced; try again")
            if found.st_size > MAX_COPIED:
                raise PolicyError(
                    f"read: wasm copies a single file, and {place.host!r} is above "
                    f"{format_size(MAX_COPIED)}; name its folder"
                )
            if os.path.islink(target := os.path.join(mounts[parent].host, name)):
                os.unlink(target)  # The home folder has one for each grant.
            try:
                with open(target, "xb") as copy:
                    self._lent += [target] * is_shared
                    shutil.copyfileobj(source, copy)
            except FileExistsError:
                if not is_shared:
                    raise

    @property
    def _shelf(self) -> str:
        return f"{self._directories.root}.files"

    @property
    def used(self) -> int:
        """Bytes that its programs have written, as of the last `survey`."""
        return self._usage.used if self._usage else 0

    def begin_run(self) -> None:
        if self._usage:
            self._usage.begin()

    def survey_due(self, *, final: bool) -> bool:
        return bool(self._usage and self._usage.due(self._disk or 0, final=final))

    def survey(self, nameless: Iterable[os.stat_result]) -> None:
        if self._usage:
            self._usage.walk(nameless)

    def open_layer(self) -> Replica | None:
        return self._directories.open_layer()

    def remove(self) -> None:
        for path in self._lent:
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._directories.remove()
        if os.path.isdir(self._shelf):
            shutil.rmtree(self._shelf, ignore_errors=True)
