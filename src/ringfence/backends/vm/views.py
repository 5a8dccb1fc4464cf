"""Splits a layout between the host, which enforces it, and the machine, which completes it.

On the host the layout is built as one folder, the view, which the monitor shares with the machine.
The machine mounts it twice: at `CACHED` for what doesn't change, which is also its root, and at
`LIVE` for the policy's own paths. This module only plans, in the caller.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.vm.guest import CACHED, LIVE, ROOT, SCRATCH
from ringfence.backends.wrapped.mounted import own_folder
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import nearest, within
from ringfence.plan import system
from ringfence.plan.access import Access

VIEW = "/view"
"""In the monitor's root. It holds `root`, and `image` if that is to lie beneath it."""

_COVER = "/.ringfence/cover"
_FOR_THE_MACHINE = ("scratch", "proc", "devpts")

Filesystem = tuple[str, str, str, str]
"""A source, place, type and options. With no type, it is a bind."""


class HostView(NamedTuple):
    """How the view of one box is built, in the monitor's root."""

    mounts: list[Mount]
    directories: str  # the host's folder that holds those in `own`
    own: dict[str, str]  # the sandbox's own folders, by target
    file_size: int | None  # of the largest file that may be written in it


class MachineRoot(NamedTuple):
    """How the machine's init builds the sandbox's root from the view."""

    filesystems: list[Filesystem]
    mounts: list[Mount]
    read_only_last: list[str]
    seed: str  # where a read-only workspace can be filled, or ""


class Views:
    def __init__(self, isolation: Isolation, access: Access) -> None:
        self._layout = isolation.layout
        # The stage holds what the others are made from, so it is covered last.
        planned = sorted(isolation.layout.mounts, key=lambda step: step.target == STAGE)
        self._image = next((step for step in planned if step.kind == "root"), None)
        self._steps = {step.target: step for step in planned if step.kind != "root"}
        self._granted = {grant.path for grant in access.grants}
        # Sockets, deleted files and shared mappings work best in the machine's own memory. A
        # second machine can share only what is on the host.
        local = {"run", "shm", *["tmp"] * (not isolation.lends)}
        self.own = {
            target: step
            for target, step in self._steps.items()
            if step.kind == "overlay" or (step.kind == "scratch" and step.source not in local)
        }
        """The steps whose files are in the sandbox's directories on the host."""

    def on_host(
        self, directories: Directories, first: Views | None, file_size: int | None
    ) -> HostView:
        """`first` belongs to a box whose files this one shares."""
        steps = [Mount("scratch", VIEW)]
        if self._image:
            steps.append(self._image._replace(kind="bind", target=f"{VIEW}/image", writable=False))
        steps += [
            s._replace(target=f"{VIEW}/root{s.target}")
            for s in self._host_mounts(directories, first)
        ]
        named = (
            step._replace(source=f"{n}", name="")
            if step.kind == "scratch"
            else step._replace(name=f"{n}" * (step.kind == "bind"))
            for n, step in enumerate(steps)
        )
        view = [step._replace(fresh=True) for step in named]
        top = directories.roots[-1]
        folders = {t: os.path.relpath(own_folder(s, directories), top) for t, s in self.own.items()}
        own = {f"{VIEW}/root{target}": name for target, name in folders.items()}
        return HostView(view, top, own, file_size)

    def _host_mounts(self, directories: Directories, first: Views | None) -> Iterator[Mount]:
        for target, step in self._steps.items():
            if target in self.own:
                yield step._replace(kind="scratch", writable=step.writable or self._is_seeded(step))
            elif step.kind in _FOR_THE_MACHINE:
                yield step._replace(kind="scratch", writable=False)  # a mount point
            elif step.kind == "copy":
                yield step._replace(
                    kind="bind", source=os.path.realpath(step.source), identity=None
                )
            elif step.kind == "cover":
                yield Mount("text", _COVER + target, step.source, folder=False)
            elif step.kind == "text" and first and self._around(target) in first.own:
                continue  # The first box has made it.
            elif step.kind != "device" and not self._was_left_out(step, directories):
                yield step

    def in_machine(
        self, directories: Directories, shares: Sequence[Filesystem], tmpfs: int
    ) -> MachineRoot:
        """`shares` put the view at `CACHED` and at `LIVE`. `tmpfs` is a size in bytes."""
        options = f"mode=755,size={tmpfs},nr_inodes={tmpfs // 2048 + 256}"
        root: Filesystem = f"{CACHED}/root", ROOT, "", ""
        if self._image:
            layers = f"lowerdir={CACHED}/root:{CACHED}/image"
            root = "root", ROOT, "overlay", f"{layers},upperdir={SCRATCH}/up,workdir={SCRATCH}/work"
        staged = {"cached": f"{CACHED}/root", "live": f"{LIVE}/root", "dev": "/dev"}
        cwd = self._steps[self._layout.cwd]
        return MachineRoot(
            filesystems=[
                *shares,
                ("tmpfs", SCRATCH, "tmpfs", options),
                root,
                ("tmpfs", f"{ROOT}/dev", "tmpfs", "mode=755,size=1m"),
                ("tmpfs", ROOT + STAGE, "tmpfs", "mode=700"),
                (SCRATCH, f"{ROOT}{STAGE}/scratch", "", ""),
                *((source, f"{ROOT}{STAGE}/{name}", "", "") for name, source in staged.items()),
            ],
            mounts=list(self._machine_mounts(directories)),
            read_only_last=["/dev", *["/"] * (not (self._image and self._image.writable))],
            seed=f"{STAGE}/live{cwd.target}" if self._is_seeded(cwd) else "",
        )

    def _machine_mounts(self, directories: Directories) -> Iterator[Mount]:
        for target, step in self._steps.items():
            live = Mount("bind", target, f"{STAGE}/live{target}", *step[3:6])
            is_granted = step.kind == "bind" and target in self._granted
            is_settled = not step.writable and system.is_system(target)
            if target in self.own or (is_granted and not is_settled):
                yield live
            elif step.kind == "device":
                yield step._replace(source=STAGE + target)
            elif step.kind == "cover":
                yield live._replace(source=f"{STAGE}/cached{_COVER}{target}")
            elif step.kind in _FOR_THE_MACHINE:
                yield step
            elif step.kind in ("bind", "copy") and (step.fresh or self._image):
                yield live._replace(source=f"{STAGE}/cached{target}")
            elif step.kind in ("link", "text") and self._is_covered(target):
                yield step
            elif step.kind == "pin" and not (
                step.writable or self._was_left_out(step, directories)
            ):
                yield step  # So that access(2) says that it is read-only.
            elif step.kind == "mask" and self._is_used_directly(target):
                yield step  # So that a download can tell it from a file that is locked.

    def _is_seeded(self, step: Mount) -> bool:
        """Whether it is a read-only workspace that is no host folder, so `files` may fill it."""
        return bool(self._layout.seed) and step.target == self._layout.cwd

    def _is_used_directly(self, path: str) -> bool:
        """Whether `path` is in a granted folder of the host's, and not in a copy."""
        grant = nearest(path, self._granted)
        return bool(grant) and grant not in self.own

    def _around(self, path: str) -> str:
        """The target of the mount that `path` is beneath, or ""."""
        return nearest(path.rpartition("/")[0], self._steps)

    def _is_covered(self, path: str) -> bool:
        """Whether `path` is in a folder that the machine makes, and not in the view."""
        if around := self._around(path):
            return self._steps[around].kind == "scratch" and around not in self.own
        return within(path, "/dev")

    def _was_left_out(self, step: Mount, directories: Directories) -> bool:
        """Whether it is a pin or a mask on what a copy lacks."""
        if step.kind not in ("pin", "mask"):
            return False
        around = self._around(step.target)
        while around and self._steps[around].kind == "pin":
            around = self._around(around)
        return around in directories.copies and not os.path.lexists(directories.inside(step.target))
