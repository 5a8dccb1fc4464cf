"""The start of a `native` guest: a fork of the fork server, and pid 1 of a new pid namespace."""

from __future__ import annotations

import marshal
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import confine, startup
from ringfence.guest.confine_steps import BoxRequest
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become
from ringfence.linux import passing

if TYPE_CHECKING:
    from ringfence.plan.spec import NativeSpec


def start(fds: list[int], fork: Callable[[], int]) -> NoReturn:
    """`fds` are the channel, a file with the plan, the cgroup entries, and `BoxRequest.fds`."""
    channel = fds[0]
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        plan: NativeSpec = passing.read_plan(fds[1])
        cgroups, others = fds[2 : 2 + plan["cgroups"]], fds[2 + plan["cgroups"] :]
        scratch, expected, borrowed = marshal.loads(os.read(channel, 65536))
        # For `elevate`, this box borrows the scratch folders of another.
        names = ["their mounts", "their scratch", "template"] if borrowed else ["template"]
        request = BoxRequest(scratch, borrowed, dict(zip(names, others)))  # noqa: B905
        if "shim" in plan:  # Other back ends fork their shims here too. This call never returns.
            script.import_late(plan["shim"]).start(plan, request, channel, cgroups, expected)
        if plan["supervisor"]:
            script.import_late(startup.SUPERVISOR).load(plan["supervisor"])
        if plan["python"]:
            sys.meta_path.clear()  # The root will be an image's, and no module may come from it.
        confined = confine.native(plan, request)
        startup.serve(plan, channel, confined, cgroups, fork, expected, plan["labels"])
    except Become:
        raise
    except BaseException as error:
        startup.refuse(channel, error)
