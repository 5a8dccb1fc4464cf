"""What a guest on Linux does between `confine` and its loop: gets ready, and tells the host."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import confine, programs, wire, worker
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_all_but
from ringfence.guest.observer import DenialObserver
from ringfence.guest.python import preload, script
from ringfence.linux import passing

if TYPE_CHECKING:
    from ringfence.guest.confine_steps import Handles
    from ringfence.plan.spec import IsolatedSpec

SUPERVISOR = "ringfence.guest.supervisor.serving"


def serve(
    plan: IsolatedSpec,
    channel: int,
    confined: confine.Confined,
    cgroups: list[int],
    fork: Callable[[], int],
    expected: str,
    labels: Sequence[tuple[str, str]] = (),
) -> NoReturn:
    """Run the guest's loop, where the channel can pass descriptors."""
    handles, workspace, io = confined
    close_all_but([channel, workspace, io, *cgroups, *(fd for _, fd in handles)])
    # Before READY, since the host may use the supervisor's private layer at once.
    ready = setup(plan, confined, cgroups, fork, labels)
    announce(channel, handles)
    Agent(ready, channel, expected).serve()


def setup(
    plan: IsolatedSpec,
    confined: confine.Confined,
    cgroups: list[int],
    fork: Callable[[], int],
    labels: Sequence[tuple[str, str]] = (),
) -> worker.Setup:
    observer = _observer(plan)
    return worker.Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        scripts=plan["scripts"],
        workspace=confined.workspace,
        io=confined.io,
        cgroups=cgroups,
        rlimits=plan["rlimits"],
        restrict=partial(confine.job, plan, labels, observer is not None),
        observer=observer,
        allow_only=programs.allow_only if plan["landlock"] else None,
        fork=fork,
        python=plan["python"],
    )


def _observer(plan: IsolatedSpec) -> worker.Observer | None:
    """What answers the jobs' seccomp notifications, if there are to be any."""
    if own := plan["supervisor"]:
        serving = script.import_late(SUPERVISOR)
        supervisor: worker.Observer = serving.Supervisor(own, serving.View.revive(own["view"]))
        return supervisor
    return DenialObserver(plan["observed"]) if plan["observed"] else None


def import_preloads(modules: list[str]) -> None:
    if problem := preload.import_modules(modules):
        raise ImportError(f"preload: can't import {problem}")


def keep_only_variables(names: Collection[str]) -> None:
    """Remove from the guest's environment what the program that started it has added."""
    for name in os.environ.keys() - names:
        del os.environ[name]


def announce(channel: int, handles: Handles, kind: int = wire.READY) -> None:
    """Tell the host that the sandbox is confined, and give it `handles`, which are closed here."""
    names, fds = zip(*handles)  # noqa: B905
    passing.send_fds(channel, wire.frame(kind, 0, " ".join(names).encode()), fds)
    for fd in fds:
        os.close(fd)


def refuse(channel: int, error: BaseException) -> NoReturn:
    """Tell the host why the guest can't go on, and exit."""
    try:
        text = error.strerror if isinstance(error, OSError) and not error.filename else error
        os.write(channel, wire.frame(wire.FAILED, 0, os.fsencode(f"{text}")))
    finally:
        os._exit(1)
