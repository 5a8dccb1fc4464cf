"""Translates a layout into the mounts of a container, in the caller.

An engine makes only mounts. So small files and links are made on the host: in the box's scratch
folders, or, if their place is in the read-only root, in a support folder that is mounted there.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ringfence import safefs
from ringfence.backends.directories import Directories
from ringfence.backends.docker import settings
from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.image_layout import OURS
from ringfence.backends.docker.roots import Root
from ringfence.backends.docker.settings import BindMount, Device, HostConfig
from ringfence.backends.isolated import Isolation
from ringfence.backends.wrapped.mounted import own_folder
from ringfence.backends.wrapped.planning import FirstBox, WrapperRequest
from ringfence.backends.wrapped.translation import Translation
from ringfence.errors import Unavailable
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within
from ringfence.plan import system
from ringfence.plan.access import Access
from ringfence.policy import Policy

_ENGINES_OWN = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/passwd", "/etc/group")
_PLAIN = re.compile(r"[\w./+@~ -]+")


class ContainerSetup(NamedTuple):
    """What all the containers of one blueprint have in common."""

    engine: Engine
    root: Root
    policy: Policy
    access: Access
    reaches_in: bool  # the shim can enter the container's namespaces
    in_memory: bool  # writable scratch folders are tmpfs mounts
    supplied: list[str]  # the top-level folders that come from the support folder


def support_folder(directories: Directories) -> str:
    return f"{directories.root}/support"


class ContainerMounts(Translation):
    def __init__(
        self,
        setup: ContainerSetup,
        isolation: Isolation,
        directories: Directories,
        first: FirstBox | None,
    ) -> None:
        super().__init__(isolation, directories, first)
        self._setup, self._support = setup, support_folder(directories)
        self._binds: dict[str, BindMount] = {}
        self._tmpfs: dict[str, str] = {}
        self._devices: list[Device] = []
        self._owners: dict[str, tuple[int, int]] = {}

    def request(self) -> tuple[WrapperRequest, HostConfig]:
        """What the shim and the guest are told, and what the engine is."""
        engine, root = self._setup.engine, self._setup.root
        for top in self._setup.supplied:
            self._mount_empty(Mount("support", top), self._support + top)
        self._request.terms["/dev/mqueue"] = True, False
        self._translate()
        volumes = settings.empty_volumes(engine, root, [*self._binds, *self._tmpfs])
        return self._request, {
            "Mounts": list(self._binds.values()),
            "Tmpfs": self._tmpfs | volumes,
            "Devices": self._devices,
        }

    def _ask_for(self, step: Mount, source: str, writable: bool) -> None:
        self._make_point(step)
        plain_source, plain_target = self._plain_paths(source, step.target)
        self._binds[step.target] = {
            "Type": "bind",
            "Source": plain_source,
            "Target": plain_target,
            "ReadOnly": not writable,
        }
        is_ours = any(within(source, root) for root in self._directories.roots)
        around = self._around(step.target)[0].target
        owner = self._owners.get(around) if step.kind == "pin" else step.owner
        is_granted = any(within(step.target, grant.path) for grant in self._setup.access.grants)
        if owner and is_granted and not is_ours:
            mapped = Mount("bind", step.target, source, writable, step.noexec, step.folder)
            self._request.stage.append(mapped._replace(owner=owner, optional=step.optional))
            self._owners[step.target] = owner

    def _plain_paths(self, source: str, target: str) -> tuple[str, str]:
        """Replace a path that the engine would misread by a link to it.

        Podman takes a comma for more options, and JSON has no raw bytes. A target's link is at
        least as deep as the target, since the engine mounts shallower targets first.
        """
        is_plain = _PLAIN.fullmatch if self._setup.engine.is_podman else str.isprintable
        number = len(self._binds)
        if not is_plain(source):
            if not is_plain(self._support):
                raise Unavailable(f"backend: it can't use {self._support!r}; set XDG_STATE_HOME")
            os.symlink(source, source := f"{self._support}/{number}.link")
        if not is_plain(target):
            alias = f"{OURS}{'/to' * target.count('/')}/{number}"
            os.makedirs(os.path.dirname(self._support + alias), exist_ok=True)
            os.symlink(target, self._support + alias)
            target = alias
        return source, target

    def _text(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if not source or step.target in _ENGINES_OWN:
            self._cover(step)
        elif not self._made_by_first(step):
            with self._parent(around, step.target) as (folder, name):
                _write(name, step.source, folder)

    def _cover(self, step: Mount) -> None:
        _write(path := f"{self._support}/{len(self._binds)}.file", step.source)
        self._mount(step, path)

    def _link(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if source and not self._made_by_first(step):
            with self._parent(around, step.target) as (folder, name):
                os.symlink(step.source, name, dir_fd=folder)
        self._pin_link_to_python(step)

    def _device(self, step: Mount) -> None:
        if step.target not in system.DEVICES:
            self._devices.append(
                Device(PathOnHost=step.source, PathInContainer=step.target, CgroupPermissions="rw")
            )

    def _scratch(self, step: Mount) -> None:
        setup = self._setup
        if setup.in_memory and step.writable:
            self._make_point(step)
            user = self._isolation.user.inside
            self._tmpfs[step.target] = settings.tmpfs(setup.engine, setup.policy, user)
            self._mounted[step.target] = step, ""
            self._request.terms[step.target] = True, True
            self._request.tmpfs += [step.target] * (step.target != STAGE)
            return
        self._make_folder(folder := own_folder(step, self._directories))
        # The shim makes a workspace read-only, after cloning a writable mount of it for `files`.
        is_seeded = step.target == self._request.cwd and setup.reaches_in and not self._first
        self._mount(step._replace(noexec=step.noexec and setup.reaches_in), folder, None, is_seeded)

    _overlay = _scratch

    def _mask_folder(self, step: Mount) -> None:
        self._mount_empty(step, f"{self._support}/{len(self._binds)}.mask")

    def _mount_empty(self, step: Mount, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)
        self._mount(step, folder)

    def _make_point(self, step: Mount) -> None:
        """The engine can't make a mount point in a read-only folder, and its own are root's."""
        around, source = self._around(step.target)
        is_own = around.kind in ("support", "mask", "scratch")
        if source and is_own:
            with (
                contextlib.suppress(FileExistsError),
                self._parent(around, step.target) as (at, name),
            ):
                if step.folder:
                    self._make_folder_in(name, at)
                else:
                    _write(name, "", at)

    @contextlib.contextmanager
    def _parent(self, around: Mount, path: str) -> Iterator[tuple[int, str]]:
        """The host's folder and name for `path`, reached by no link: a first box may plant one."""
        above, name = os.path.split(os.path.relpath(path, around.target))
        with (
            safefs.Closing(safefs.open_folder(self._mounted[around.target][1], locate=True)) as top,
            safefs.folder_at(top, above, locate=True, make=self._make_folder_in) as folder,
        ):
            yield folder, name

    def _make_folder_in(self, name: str, folder: int) -> None:
        os.mkdir(name, 0o755, dir_fd=folder)
        if owner := self._isolation.user.switch:
            os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)


def _write(name: str, text: str, folder: int | None = None) -> None:
    with open(
        os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
    ) as file:
        os.fchmod(file.fileno(), 0o755 if text.startswith("#!") else 0o644)
        file.write(os.fsencode(text))
