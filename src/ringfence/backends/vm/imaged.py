"""The blueprint of a machine whose root is an image."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ringfence.backends import scratch
from ringfence.backends.blueprint import Blueprint, PlanCache, shape
from ringfence.backends.vm.blueprint import MachineBlueprint
from ringfence.linux.mounts import Mount
from ringfence.plan import layout
from ringfence.plan.access import resolve_access
from ringfence.plan.image_root import ImageRoot
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy


def draw(plain: Blueprint, policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    """`plain` is the blueprint of `policy` with no image."""
    assert isinstance(plain, MachineBlueprint)
    isolation, access = plain.isolation, resolve_access(policy)
    inside = ImageRoot(policy, isolation.runtime)
    planned = layout.plan(
        policy,
        access,
        isolation.user,
        isolation.runtime,
        None,
        isolation.network_config,
        needs.tools,
        inside,
    )
    mounts = tuple(_adapted(planned.mounts, inside.image.root))
    workspace = next(step for step in mounts if step.target == planned.cwd)
    if workspace.kind == "overlay":
        access = access._replace(workspace=workspace.source)
    isolation = isolation._replace(shape=shape(policy), layout=planned._replace(mounts=mounts))
    key = isolation._replace(runtime=None), plain.program, scratch.parent()  # type: ignore[arg-type]
    kind = type(plain)
    return plan_cache.obtain(
        policy, needs, key, lambda: kind(plain.program, policy, isolation, access)
    )


def _adapted(mounts: tuple[Mount, ...], root: str) -> Iterator[Mount]:
    """The image's working folder becomes a copy, whose changes the host can see."""
    for step in mounts:
        if step.kind == "overlay" and step.optional:
            yield step._replace(kind="bind", writable=False)
        elif step.kind == "workdir" and os.path.isdir(root + step.target):
            yield step._replace(kind="overlay", source=root + step.target)
        elif step.kind == "workdir":
            yield step._replace(kind="scratch", source="workspace")
        elif step.kind != "carry":
            yield step
