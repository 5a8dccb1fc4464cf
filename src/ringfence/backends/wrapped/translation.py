"""Goes through a layout for one box. A subclass has a method for each other kind of step."""

from __future__ import annotations

import contextlib
import os
import stat
from abc import ABC, abstractmethod

from ringfence.backends.directories import Directories
from ringfence.backends.wrapped.blueprint import JobSpecs, WrappedBlueprint
from ringfence.linux import calls
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import nearest, within

OWN = ("scratch", "overlay")


def own_folder(step: Mount, directories: Directories) -> str:
    """The host's folder behind a scratch folder or an overlay."""
    if step.kind == "overlay":
        return directories.copies[step.source]
    # The sandbox directories' own home has links where this one has mount points.
    name = "house" if step.source == "home" else step.source
    return f"{directories.root if step.target == STAGE else directories.roots[-1]}/{name}"


class Translation(ABC):
    """`first` are the mounts of the box whose files it shares, if it does."""

    def __init__(
        self, blueprint: WrappedBlueprint, directories: Directories, first: dict[str, Mount] | None
    ) -> None:
        self._blueprint, self._isolation = blueprint, blueprint.isolation
        self._directories, self._first = directories, first
        self._specs = JobSpecs([], self._isolation.layout.cwd, dict(self._isolation.layout.env))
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
            self._specs.covered[step.target] = step.identity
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
            return self._hold_link(step)
        self._mount(step, source, identity)

    def _proc(self, step: Mount) -> None:
        self._specs.terms[step.target] = step.writable, False

    def _devpts(self, step: Mount) -> None:
        self._specs.terms[step.target] = True, False

    def _anchors(self) -> list[Mount]:
        """The folders on the way to each mount, if a second box is to find them unchanged.

        It reaches its Python by these paths, while the first is free to rename folders.
        """
        mounts = {step.target: step for step in self._isolation.layout.mounts}
        held = self._first or (mounts if self._isolation.lends else {})
        folders = set()
        for path, step in held.items():
            is_own = step.kind in OWN and not within(path, "/.ringfence")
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

    def _hold_if_pythons(self, step: Mount) -> None:
        """A second box reaches its Python by these links."""
        if (self._isolation.lends or self._first) and step.target in self._python_links:
            self._hold_link(step)

    def _hold_link(self, step: Mount) -> None:
        """Bubblewrap can't mount on a link."""
        if self._around(step.target)[0].writable:
            self._specs.amendments.append(Mount("pin", step.target, folder=False, ours=False))

    def _mount(
        self,
        step: Mount,
        source: str,
        identity: tuple[int, int] | None = None,
        writable: bool = False,
    ) -> None:
        self._ask_for(step, source, writable or step.writable)
        self._mounted[step.target] = step, source
        self._specs.terms[step.target] = step.writable, step.noexec
        self._specs.points.append(step.target)
        if identity:
            self._specs.shown[step.target] = identity

    def _around(self, path: str) -> tuple[Mount, str]:
        """The mount that `path` is beneath, and where the host has `path`, if it does."""
        if not (folder := nearest(path.rpartition("/")[0], self._mounted)):
            return Mount("", "/"), ""
        step, source = self._mounted[folder]
        return step, source and source + path[len(folder) :]

    def _is_there(self, step: Mount) -> bool:
        """Whether the first box has made it, in a folder that they share."""
        source = self._around(step.target)[1]
        is_shared = self._first and within(source, self._directories.roots[-1])
        return bool(is_shared and step.target in (self._first or ()))

    def _make_folder(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            if owner := self._isolation.user.switch:
                os.chown(path, *owner, follow_symlinks=False)
