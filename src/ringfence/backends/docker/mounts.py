"""Puts a layout in the engine's words.

An engine makes only mounts. So small files and links are made on the host, in the box's own
folders, or in its kit if their place is in the root.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ringfence.backends.directories import Directories
from ringfence.backends.docker import settings
from ringfence.backends.docker.imaged import OURS
from ringfence.backends.wrapped.blueprint import JobSpecs
from ringfence.backends.wrapped.translation import Translation, own_folder
from ringfence.errors import Unavailable
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within
from ringfence.plan import system

if TYPE_CHECKING:
    from ringfence.backends.docker.local import LocalBlueprint

_ENGINES_OWN = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/passwd", "/etc/group")
_PLAIN = re.compile(r"[\w./+@~ -]+")
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def kit(directories: Directories) -> str:
    return f"{directories.root}/kit"


class Mounts(Translation):
    _blueprint: LocalBlueprint

    def specs(self) -> tuple[JobSpecs, dict[str, Any]]:
        """The plan, and the engine's part of it."""
        blueprint, specs = self._blueprint, self._specs
        self._binds: dict[str, dict[str, Any]] = {}
        self._tmpfs: dict[str, str] = {}
        self._devices: list[dict[str, str]] = []
        self._owners: dict[str, tuple[int, int]] = {}
        self._kit = kit(self._directories)
        for top in blueprint.kit_folders:
            self._from_kit(Mount("kit", top), self._kit + top)
        specs.terms["/dev/mqueue"] = True, False
        self._translate()
        volumes = settings.sealed_volumes(
            blueprint.engine, blueprint.root, [*self._binds, *self._tmpfs]
        )
        mounts = list(self._binds.values())
        return specs, {"Mounts": mounts, "Tmpfs": self._tmpfs | volumes, "Devices": self._devices}

    def _ask_for(self, step: Mount, source: str, writable: bool) -> None:
        self._make_point(step)
        self._binds[step.target] = {
            "Type": "bind",
            **self._spelled(source, step.target),
            "ReadOnly": not writable,
        }
        is_ours = any(within(source, root) for root in self._directories.roots)
        around = self._around(step.target)[0].target
        owner = self._owners.get(around) if step.kind == "pin" else step.owner
        if owner and not is_ours and self._blueprint.is_granted(step.target):
            mapped = Mount("bind", step.target, source, writable, step.noexec, step.folder)
            self._specs.stage.append(mapped._replace(owner=owner, optional=step.optional))
            self._owners[step.target] = owner

    def _spelled(self, source: str, target: str) -> dict[str, str]:
        """Podman would take a comma in a path for more options, and JSON has no raw bytes.

        So the engine is given a link to such a path. It mounts shallower targets first.
        """
        is_plain = _PLAIN.fullmatch if self._blueprint.engine.is_podman else str.isprintable
        number = len(self._binds)
        if not is_plain(source):
            if not is_plain(self._kit):
                raise Unavailable(f"backend: it can't use {self._kit!r}; set XDG_STATE_HOME")
            os.symlink(source, source := f"{self._kit}/{number}.link")
        if not is_plain(target):
            alias = f"{OURS}{'/to' * target.count('/')}/{number}"
            os.makedirs(os.path.dirname(self._kit + alias), exist_ok=True)
            os.symlink(target, self._kit + alias)
            target = alias
        return {"Source": source, "Target": target}

    def _text(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if not source or step.target in _ENGINES_OWN:
            self._cover(step)
        elif not self._is_there(step):
            with self._beside(around, step.target) as (folder, name):
                _write(name, step.source, folder)

    def _cover(self, step: Mount) -> None:
        _write(path := f"{self._kit}/{len(self._binds)}.file", step.source)
        self._mount(step, path)

    def _link(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if source and not self._is_there(step):
            with self._beside(around, step.target) as (folder, name):
                os.symlink(step.source, name, dir_fd=folder)
        self._hold_if_pythons(step)

    def _device(self, step: Mount) -> None:
        if step.target not in system.DEVICES:
            paths = {"PathOnHost": step.source, "PathInContainer": step.target}
            self._devices.append(paths | {"CgroupPermissions": "rw"})

    def _scratch(self, step: Mount) -> None:
        blueprint = self._blueprint
        if blueprint.in_memory and step.writable:
            self._make_point(step)
            user = self._isolation.user.inside
            self._tmpfs[step.target] = settings.tmpfs(blueprint.engine, blueprint.policy, user)
            self._mounted[step.target] = step, ""
            self._specs.terms[step.target] = True, True
            self._specs.tmpfs += [step.target] * (step.target != STAGE)
            return
        self._make_folder(folder := own_folder(step, self._directories))
        # The shim seals a workspace, once it has taken a way for `files` to get in.
        is_seeded = step.target == self._specs.cwd and blueprint.reaches_in and not self._first
        self._mount(
            step._replace(noexec=step.noexec and blueprint.reaches_in), folder, None, is_seeded
        )

    _overlay = _scratch

    def _mask_folder(self, step: Mount) -> None:
        self._from_kit(step, f"{self._kit}/{len(self._binds)}.mask")

    def _from_kit(self, step: Mount, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)
        self._mount(step, folder)

    def _make_point(self, step: Mount) -> None:
        """The engine can't in a read-only folder, and elsewhere would make it root's."""
        around, source = self._around(step.target)
        is_own = around.kind in ("kit", "mask", "scratch")
        if source and is_own:
            with (
                contextlib.suppress(FileExistsError),
                self._beside(around, step.target) as (at, name),
            ):
                if step.folder:
                    self._make_folder_in(at, name)
                else:
                    _write(name, "", at)

    @contextlib.contextmanager
    def _beside(self, around: Mount, path: str) -> Iterator[tuple[int, str]]:
        """The host's folder and name for `path`. The first box may have put links on the way."""
        *above, name = os.path.relpath(path, around.target).split("/")
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(self._mounted[around.target][1], _FOLDER))
            for step in above:
                with contextlib.suppress(FileExistsError):
                    self._make_folder_in(folder, step)
                stack.callback(os.close, folder := os.open(step, _FOLDER, dir_fd=folder))
            yield folder, name

    def _make_folder_in(self, folder: int, name: str) -> None:
        os.mkdir(name, 0o755, dir_fd=folder)
        if owner := self._isolation.user.switch:
            os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)


def _write(name: str, text: str, folder: int | None = None) -> None:
    with open(
        os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
    ) as file:
        os.fchmod(file.fileno(), 0o755 if text.startswith("#!") else 0o644)
        file.write(os.fsencode(text))
