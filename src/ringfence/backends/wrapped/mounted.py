"""For the back ends that hand each mount of a layout to another program: bubblewrap, the container
engines and the virtual machines.

Scratch space is a folder on the host's disk, and each overlay is replaced by a copy.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ringfence.backends import scratch
from ringfence.backends.box import starting
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE, PACKAGE
from ringfence.backends.wrapped.planning import BoxFolders, FirstBox
from ringfence.errors import Unavailable
from ringfence.linux import landlock
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within
from ringfence.plan import packages
from ringfence.plan.access import Access, Grant
from ringfence.plan.mount_tree import OUR_MODULES

OWN_KINDS = ("scratch", "overlay")
"""The mounts whose files are in the sandbox's directories."""
_PIP_LAYER = "/.ringfence/packages"


def adapt(isolation: Isolation) -> Isolation:
    """Add ringfence's own code to the layout, and replace the overlays on Python's packages.

    Those become read-only, and pip installs into a scratch folder instead.
    """
    planned, python = isolation.layout, isolation.runtime.python
    found = os.stat(PACKAGE)
    owner = (found.st_uid, found.st_gid) if isolation.user.switch else None
    mounts = [Mount("bind", MOUNTED_PACKAGE, PACKAGE, owner=owner)]
    for step in planned.mounts:
        is_python = step.kind == "overlay" and step.optional
        mounts.append(step._replace(kind="bind", writable=False) if is_python else step)
    env = dict(planned.env)
    made_read_only = {
        step.target
        for step in planned.mounts
        if step.kind == "overlay" and step.optional and step.writable
    }
    rules = [rule for rule in planned.rules if rule[0] not in made_read_only]
    if made_read_only:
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
    adapted = planned._replace(mounts=tuple(mounts), rules=tuple(rules), env=tuple(env.items()))
    return isolation._replace(layout=adapted)


def own_folder(step: Mount, directories: Directories) -> str:
    """The host's folder behind a scratch folder or an overlay."""
    if step.kind == "overlay":
        return directories.copies[step.source]
    # The home folder of `Directories` has links where this one needs mount points.
    name = "house" if step.source == "home" else step.source
    return f"{directories.root if step.target == STAGE else directories.roots[-1]}/{name}"


@contextlib.contextmanager
def new_folders(
    blueprint: IsolatedBlueprint, access: Access, first: FirstBox | None
) -> Iterator[BoxFolders]:
    """Make the folders of a box that is started in the block. If that fails, they are removed."""
    steps = blueprint.mounts.values()
    copied = [Grant(step.source, "overlay") for step in steps if step.kind == "overlay"]
    # What is mounted over a part of a copy needn't be copied, and is never a change.
    over = [step.target for step in steps if step.kind in ("bind", "mask")]
    access = access._replace(grants=copied, links={}, hidden=[*access.hidden, *over])
    assert blueprint.disk
    with starting() as undo:
        directories = Directories(
            blueprint.policy,
            access,
            blueprint.disk,
            first.directories if first else None,
            owner=blueprint.isolation.user.switch,
        )
        undo.callback(directories.remove)
        if mount_points := _mount_points(blueprint, first) if first else None:
            undo.callback(mount_points.erase)
        stand_ins = {
            step.target: own_folder(step, directories)
            for step in steps
            if step.kind == "scratch" and step.source in ("home", "tmp", "shm")
        }
        yield BoxFolders(directories, stand_ins, mount_points)


def refuse_new_mounts_in_shared(blueprint: IsolatedBlueprint, first: FirstBox, fix: str) -> None:
    """For a wrapper that follows links as it mounts, since the first box could plant one."""
    shared = _shared(first)
    for target in blueprint.mounts.keys() - first.blueprint.mounts.keys():
        if any(within(target, folder) for folder in shared):
            raise Unavailable(
                f"backend: {blueprint.backend} can't safely add {target} to a sandbox that is in "
                f"use; {fix}, or open another sandbox"
            )


def _mount_points(blueprint: IsolatedBlueprint, first: FirstBox) -> scratch.MountPoints:
    root = first.directories.root
    shared = {
        target: os.path.relpath(own_folder(step, first.directories), root)
        for target, step in _shared(first).items()
    }
    folder = os.open(root, os.O_PATH)
    try:
        return scratch.MountPoints(folder, shared, blueprint.mounts.values())
    finally:
        os.close(folder)


def _shared(first: FirstBox) -> dict[str, Mount]:
    """The mounts that a second box takes over from the first."""
    mounts = first.blueprint.mounts.items()
    return {target: step for target, step in mounts if step.kind in OWN_KINDS and target != STAGE}
