"""Translates a layout into a `WrapperRequest` for one box, in the caller.

Each step is handled by the method that is named for its kind: `_bind`, `_mask`, `_pin` and so on.
A subclass adds the kinds that wrappers do differently, such as `_scratch` and `_link`.
"""

from __future__ import annotations

import contextlib
import os
import stat
from abc import ABC, abstractmethod

from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.wrapped.mounted import OWN_KINDS
from ringfence.backends.wrapped.planning import FirstBox, WrapperRequest
from ringfence.linux import calls
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest, within


class Translation(ABC):
    def __init__(
        self, isolation: Isolation, directories: Directories, first: FirstBox | None
    ) -> None:
        self._isolation, self._directories = isolation, directories
        self._first = first.blueprint.mounts if first else None
        """The mounts of the box whose files this one shares, if it does."""
        self._request = WrapperRequest([], isolation.layout.cwd, dict(isolation.layout.env))
        self._mounted: dict[str, tuple[Mount, str]] = {}  # with its source on the host

    @abstractmethod
    def _ask_for(self, step: Mount, source: str, writable: bool) -> None:
        """Have the wrapper mount the host's `source`."""

    @abstractmethod
    def _text(self, step: Mount) -> None: ...

    @abstractmethod
    def _mask_folder(self, step: Mount) -> None: ...

    def _translate(self) -> None:
        steps = [*self._isolation.layout.mounts, *self._anchors()]
        for step in sorted(steps, key=lambda step: step.target.split("/")):
            getattr(self, f"_{step.kind}")(step)

    def _bind(self, step: Mount) -> None:
        self._mount(step, step.source, step.identity)

    def _copy(self, step: Mount) -> None:
        with open(step.source, "rb") as file:
            self._text(step._replace(source=os.fsdecode(file.read())))

    def _mask(self, step: Mount) -> None:
        if step.identity:
            self._request.covered[step.target] = step.identity
        if step.folder:
            return self._mask_folder(step)
        unreadable = f"{self._directories.root}/unreadable"
        with contextlib.suppress(FileExistsError):
            os.close(os.open(unreadable, os.O_CREAT | os.O_EXCL, 0))
        self._mount(step, unreadable)

    def _pin(self, step: Mount) -> None:
        around, source = self._around(step.target)
        step, identity = step._replace(noexec=around.noexec), step.identity
        if within(source, self._directories.roots[-1]):
            # Where the first box has no mount point, it may have put a link to anywhere.
            if self._first is not None and step.target not in self._first:
                return
            try:
                fd = calls.locate(calls.AT_FDCWD, source, may_be_link=True)
            except OSError:
                return  # It was not copied.
            found = os.fstat(fd)
            os.close(fd)
            identity = found.st_dev, found.st_ino
        if stat.S_ISLNK(os.lstat(source).st_mode):
            return self._pin_link(step)
        self._mount(step, source, identity)

    def _proc(self, step: Mount) -> None:
        self._request.terms[step.target] = step.writable, False

    def _devpts(self, step: Mount) -> None:
        self._request.terms[step.target] = True, False

    def _anchors(self) -> list[Mount]:
        """Mounts on the folders above each mount, so that those can't be renamed.

        They are needed only with a second box, which reaches its Python by these paths.
        """
        mounts = {step.target: step for step in self._isolation.layout.mounts}
        held = self._first or (mounts if self._isolation.lends else {})
        folders = set()
        for path, step in held.items():
            is_own = step.kind in OWN_KINDS and not within(path, "/.ringfence")
            if is_own or step.kind in ("bind", "pin", "mask") or path in self._python_links:
                while path := path.rpartition("/")[0]:
                    folders.add(path)
        return [Mount("anchor", folder, writable=True) for folder in folders - mounts.keys()]

    def _anchor(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if around.writable and within(source, self._directories.roots[-1]):
            self._make_folder(source)
            self._mount(step._replace(noexec=around.noexec), source)

    @property
    def _python_links(self) -> dict[str, str]:
        return self._isolation.layout.python_files.links

    def _pin_link_to_python(self, step: Mount) -> None:
        """A second box reaches its Python by these links, so the first must not replace them."""
        if (self._isolation.lends or self._first) and step.target in self._python_links:
            self._pin_link(step)

    def _pin_link(self, step: Mount) -> None:
        """The shim does it, since a wrapper can't mount on a link."""
        if self._around(step.target)[0].writable:
            self._request.amendments.append(Mount("pin", step.target, folder=False, ours=False))

    def _mount(
        self,
        step: Mount,
        source: str,
        identity: tuple[int, int] | None = None,
        writable: bool = False,
    ) -> None:
        self._ask_for(step, source, writable or step.writable)
        self._mounted[step.target] = step, source
        self._request.terms[step.target] = step.writable, step.noexec
        self._request.points.append(step.target)
        if identity:
            self._request.shown[step.target] = identity

    def _around(self, path: str) -> tuple[Mount, str]:
        """The mount that `path` is beneath, and where the host has `path`, if it does."""
        if not (folder := nearest(path.rpartition("/")[0], self._mounted)):
            return Mount("bind", "/"), ""
        step, source = self._mounted[folder]
        return step, source and source + path[len(folder) :]

    def _made_by_first(self, step: Mount) -> bool:
        """Whether the first box has made the file or link, in a folder that both share."""
        source = self._around(step.target)[1]
        is_shared = self._first and within(source, self._directories.roots[-1])
        return bool(is_shared and step.target in (self._first or ()))

    def _make_folder(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            if owner := self._isolation.user.switch:
                os.chown(path, *owner, follow_symlinks=False)
