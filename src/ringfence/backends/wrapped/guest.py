"""The guest that bubblewrap or firejail starts. Its standard input is a socket to the shim."""

from __future__ import annotations

import _socket
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import confine, startup
from ringfence.guest.descriptors import close_from
from ringfence.guest.python import preload, script
from ringfence.guest.worker import Become
from ringfence.linux import listeners, passing

if TYPE_CHECKING:
    from ringfence.plan.spec import WrappedSpec


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    shim = _socket.socket(fileno=os.dup(0))
    preload.silence()
    _, (channel, plan_file, *cgroups) = passing.receive(shim)
    try:
        plan: WrappedSpec = passing.read_plan(plan_file)
        confined = confine.wrapped(plan, shim, listeners.open_unprivileged)
        startup.import_preloads(plan["preload"])
        startup.keep_only_variables(plan["boot_env"])
        script.rehearse()
        script.freeze()
        startup.serve(plan, channel, confined, cgroups, os.fork, plan["expected"])
    except Become as worker:
        return worker.job
    except BaseException as error:
        startup.refuse(channel, error)
