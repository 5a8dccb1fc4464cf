"""One box's folders on the host, and the preopens that show them to its programs."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import stat
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringfence.backends import plots
from ringfence.backends.access import Access, home_folder
from ringfence.backends.wasm.places import Place, Places
from ringfence.errors import PolicyError
from ringfence.launcher.wasm.plan import Mount
from ringfence.policy import Policy, format_size
from ringfence.portable import inner_path

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica

TEMP, WORKSPACE = "/tmp", "/workspace"
MAX_COPIED = 1 << 30  # bytes of a file that is granted on its own
_SOURCE = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Plot:
    """Making one may block, to copy. With `beside`, it shares that box's files."""

    def __init__(self, policy: Policy, access: Access, opened: Places, beside: Plot | None) -> None:
        self._grounds: plots.Grounds = plots.Grounds(
            policy, access, plots.parent(), beside._grounds if beside else None
        )
        grounds, self._disk = self._grounds, policy.disk
        self.cwd = inner_path(access.workspace) if access.workspace else WORKSPACE
        self.home = inner_path(home_folder())
        self._lent: list[str] = []  # copies in folders that outlast this box
        writable = not policy.read_only
        mounts = {self.home: Mount(grounds.home, self.home, writable)}
        mounts[TEMP] = Mount(grounds.temp, TEMP, True)
        if not access.workspace:
            mounts[WORKSPACE] = Mount(grounds.cwd, WORKSPACE, writable, seeded=True)
        for host, name, mode, identity in opened.folders:
            if mode == "overlay":
                mounts[name] = Mount(grounds.copies[host], name, writable, seeded=True)
            else:
                mounts[name] = Mount(host, name, mode == "write", identity=identity)
        try:
            for place in opened.files:
                self._copy_in(place, mounts, is_shared=beside is not None)
            written = {place.host for place in opened.folders if place.mode == "write"}
            self._gauge = grounds.gauge(sorted(written)) if policy.disk else None
        except BaseException:
            self.remove()
            raise
        self.mounts = list(mounts.values())

    def _copy_in(self, place: Place, mounts: dict[str, Mount], *, is_shared: bool) -> None:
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
        return f"{self._grounds.root}.files"

    @property
    def used(self) -> int:
        """Bytes that its programs have written, as of the last `survey`."""
        return self._gauge.used if self._gauge else 0

    def begin_run(self) -> None:
        if self._gauge:
            self._gauge.begin()

    def survey_due(self, *, final: bool) -> bool:
        return bool(self._gauge and self._gauge.due(self._disk or 0, final=final))

    def survey(self, nameless: Iterable[os.stat_result]) -> None:
        if self._gauge:
            self._gauge.walk(nameless)

    def open_layer(self) -> Replica | None:
        return self._grounds.open_layer()

    def remove(self) -> None:
        for path in self._lent:
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._grounds.remove()
        if os.path.isdir(self._shelf):
            shutil.rmtree(self._shelf, ignore_errors=True)
