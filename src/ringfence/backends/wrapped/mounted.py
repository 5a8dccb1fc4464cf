"""The wrappers that are told each mount of `native`'s layout, with a copy for each overlay."""

from __future__ import annotations

import os

from ringfence.backends import host
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE, PACKAGE
from ringfence.backends.scratch import MountPoints
from ringfence.backends.wrapped.blueprint import WrappedBlueprint
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.backends.wrapped.translation import OWN, own_folder
from ringfence.errors import Unavailable
from ringfence.linux import landlock
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within
from ringfence.plan import layout, packages
from ringfence.plan.access import Access, Grant
from ringfence.plan.mount_tree import OUR_MODULES
from ringfence.policy import Policy

_PIP_LAYER = "/.ringfence/packages"


class MountedBlueprint(WrappedBlueprint):
    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        super().__init__(program, policy, isolation._replace(layout=_adapt(isolation)), access)
        self.mounts = {step.target: step for step in self.isolation.layout.mounts}

    @staticmethod
    def identity(policy: Policy) -> host.Identity:
        return host.identity(policy.non_root)

    def lay_directories(self, beside: Directories | None) -> Directories:
        # What is mounted over a part of a copy needn't be copied, and is never a change.
        copied = [Grant(s.source, "overlay") for s in self.mounts.values() if s.kind == "overlay"]
        over = [step.target for step in self.mounts.values() if step.kind in ("bind", "mask")]
        access = self.access._replace(grants=copied, links={}, hidden=[*self.access.hidden, *over])
        assert self._disk
        return Directories(
            self.policy, access, self._disk, beside, owner=self.isolation.user.switch
        )

    def stand_ins(self, directories: Directories) -> dict[str, str]:
        steps = [step for step in self.mounts.values() if step.kind == "scratch"]
        return {
            s.target: own_folder(s, directories)
            for s in steps
            if s.source in ("home", "tmp", "shm")
        }

    def mount_points(self, beside: WrappedBox) -> MountPoints:
        directories = beside.directories
        shared = {
            target: os.path.relpath(own_folder(step, directories), directories.root)
            for target, step in self._shared(self._of(beside).mounts).items()
        }
        folder = os.open(directories.root, os.O_PATH)
        try:
            return MountPoints(folder, shared, self.mounts.values())
        finally:
            os.close(folder)

    @staticmethod
    def _of(box: WrappedBox) -> MountedBlueprint:
        assert isinstance(box.blueprint, MountedBlueprint)
        return box.blueprint

    def _refuse_within_shared(self, first: dict[str, Mount] | None, fix: str) -> None:
        """For a wrapper that follows links as it mounts, which the first box could plant."""
        for target in self.mounts.keys() - first.keys() if first else ():
            if any(within(target, folder) for folder in self._shared(first or {})):
                raise Unavailable(
                    f"backend: {self.backend} can't safely add {target} to a sandbox that is in "
                    f"use; {fix}, or open another sandbox"
                )

    @staticmethod
    def _shared(mounts: dict[str, Mount]) -> dict[str, Mount]:
        return {t: step for t, step in mounts.items() if step.kind in OWN and t != STAGE}


def _adapt(isolation: Isolation) -> layout.Layout:
    """The layout with our own code in it, and with no overlay on Python's packages."""
    planned, python = isolation.layout, isolation.runtime.python
    found = os.stat(PACKAGE)
    owner = (found.st_uid, found.st_gid) if isolation.user.switch else None
    mounts = [Mount("bind", MOUNTED_PACKAGE, PACKAGE, owner=owner)]
    for step in planned.mounts:
        is_python = step.kind == "overlay" and step.optional
        mounts.append(step._replace(kind="bind", writable=False) if is_python else step)
    env = dict(planned.env)
    sealed = {
        step.target
        for step in planned.mounts
        if step.kind == "overlay" and step.optional and step.writable
    }
    rules = [rule for rule in planned.rules if rule[0] not in sealed]
    if sealed:
        texts = packages.files(_PIP_LAYER, python, inside=str)  # A copy is at its real path.
        texts[f"{OUR_MODULES}/sitecustomize.py"] = packages.sitecustomize(_PIP_LAYER, python)
        mounts.append(Mount("scratch", _PIP_LAYER, "python", writable=True))
        mounts += [Mount("text", path, text, folder=False) for path, text in texts.items()]
        mounts += [Mount("link", *link) for link in packages.links(_PIP_LAYER, python).items()]
        rules.append((_PIP_LAYER, landlock.WRITE))
        env["PATH"] = f"{_PIP_LAYER}/bin:{env['PATH']}"
        env["PYTHONPATH"] = OUR_MODULES
        env["RINGFENCE_PACKAGES"] = packages.site_folder(_PIP_LAYER, python)
    mounts.sort(key=lambda step: step.target.split("/"))
    return planned._replace(mounts=tuple(mounts), rules=tuple(rules), env=tuple(env.items()))
