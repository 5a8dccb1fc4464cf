"""What bubblewrap can do on this host, and what it is asked for."""

from __future__ import annotations

import functools
import os
import re
import stat
import subprocess

from ringfence.backends import packages
from ringfence.backends.access import Access, Grant, within
from ringfence.backends.bubblewrap import options
from ringfence.backends.grounds import Grounds
from ringfence.backends.native import host, layout
from ringfence.backends.native.footprints import Footprints
from ringfence.backends.native.walls import Wall
from ringfence.backends.wrapped.blueprint import PACKAGE, Orders, WrappedBlueprint
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.errors import Unavailable
from ringfence.linux import landlock
from ringfence.linux.mounts import STAGE, Mount
from ringfence.policy import Policy

FOLLOWS_NO_LINKS = (0, 12)
"""Before this version, a link on the way to a mount point leads it to make files on the host."""

_OUR_PACKAGE = "/.ringfence/lib/ringfence"
_PIP_LAYER = "/.ringfence/packages"


@functools.cache
def version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, env={}, timeout=30).stdout
    return tuple(map(int, re.findall(rb"\d+", said)[:3]))


def owns_namespaces(program: str) -> bool:
    return not os.stat(program).st_mode & stat.S_ISUID or not os.geteuid()


class BubblewrapBlueprint(WrappedBlueprint):
    backend = "bubblewrap"

    def __init__(self, program: str, policy: Policy, wall: Wall, access: Access) -> None:
        self.reaches_in = owns_namespaces(program)
        super().__init__(program, policy, wall._replace(layout=_adapt(wall)), access)
        if policy.noexec and not self.reaches_in:
            raise Unavailable(
                "noexec: a setuid bubblewrap can't enforce it; use the native back end"
            )
        if not (policy.non_root or self.reaches_in):
            raise Unavailable("non_root: a setuid bubblewrap can't make a user root inside")
        self.mounts = {step.target: step for step in self.wall.layout.mounts}

    @staticmethod
    def identity(policy: Policy) -> host.Identity:
        return host.identity(policy.non_root)

    def lay_grounds(self, beside: Grounds | None) -> Grounds:
        # What is mounted over a part of a copy needn't be copied, and is never a change.
        copied = [Grant(s.source, "overlay") for s in self.mounts.values() if s.kind == "overlay"]
        over = [step.target for step in self.mounts.values() if step.kind in ("bind", "mask")]
        access = self.access._replace(grants=copied, links={}, hidden=[*self.access.hidden, *over])
        assert self._disk
        return Grounds(self.policy, access, self._disk, beside, owner=self.wall.user.switch)

    def orders(self, grounds: Grounds, beside: WrappedBox | None) -> Orders:
        first = self._of(beside).mounts if beside else None
        if first and version(self.program) < FOLLOWS_NO_LINKS:
            for target in self.mounts.keys() - first.keys():
                if any(within(target, folder) for folder in self._shared(first)):
                    raise Unavailable(
                        f"backend: this bubblewrap can't safely add {target} to a sandbox that is "
                        "in use; upgrade it to 0.12, or open another sandbox"
                    )
        command = self.lodger_command(_OUR_PACKAGE, beside)
        return options.Translation(self, grounds, first).orders(command)

    def footprints(self, beside: WrappedBox) -> Footprints:
        grounds = beside.grounds
        shared = {
            target: os.path.relpath(options.own_folder(step, grounds), grounds.root)
            for target, step in self._shared(self._of(beside).mounts).items()
        }
        folder = os.open(grounds.root, os.O_PATH)
        try:
            return Footprints(folder, shared, self.mounts.values())
        finally:
            os.close(folder)

    def describe(self) -> dict[str, list[str]]:
        flags = " ".join(options.namespaces(self))
        return {
            "wrapper": [f"{self.program} {flags}"],
            "scratch space": [f"{self._disk}, with a copy for each overlay"],
            **self._description(),
        }

    @staticmethod
    def _of(box: WrappedBox) -> BubblewrapBlueprint:
        assert isinstance(box.blueprint, BubblewrapBlueprint)
        return box.blueprint

    @staticmethod
    def _shared(mounts: dict[str, Mount]) -> dict[str, Mount]:
        return {t: step for t, step in mounts.items() if step.kind in options.OWN and t != STAGE}


def _adapt(wall: Wall) -> layout.Layout:
    """The layout with our own code in it, and with no overlay on Python's packages."""
    planned, python = wall.layout, wall.runtime.python
    found = os.stat(PACKAGE)
    owner = (found.st_uid, found.st_gid) if wall.user.switch else None
    mounts = [Mount("bind", _OUR_PACKAGE, PACKAGE, owner=owner)]
    for step in planned.mounts:
        is_python = step.kind == "overlay" and step.optional
        mounts.append(step._replace(kind="bind", writable=False) if is_python else step)
    env = dict(planned.env)
    sealed = {step.target for step in planned.mounts if step.kind == "overlay" and step.optional}
    rules = [rule for rule in planned.rules if rule[0] not in sealed]
    if sealed:
        texts = packages.files(_PIP_LAYER, python, inside=str)  # A copy is at its real path.
        texts[f"{layout.OUR_MODULES}/sitecustomize.py"] = packages.sitecustomize(_PIP_LAYER, python)
        mounts.append(Mount("scratch", _PIP_LAYER, "python", writable=True))
        mounts += [Mount("text", path, text, folder=False) for path, text in texts.items()]
        mounts += [Mount("link", *link) for link in packages.links(_PIP_LAYER, python).items()]
        rules.append((_PIP_LAYER, landlock.WRITE))
        env["PATH"] = f"{_PIP_LAYER}/bin:{env['PATH']}"
        env["PYTHONPATH"] = layout.OUR_MODULES
        env["RINGFENCE_PACKAGES"] = packages.site_folder(_PIP_LAYER, python)
    mounts.sort(key=lambda step: step.target.split("/"))
    return planned._replace(mounts=tuple(mounts), rules=tuple(rules), env=tuple(env.items()))
