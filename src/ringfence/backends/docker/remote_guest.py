"""The guest of a container on another machine. It checks the engine's work, and reports usage."""

from __future__ import annotations

import errno
import os
from functools import partial
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.backends.docker import counters
from ringfence.guest import container, inspection, remote
from ringfence.guest.worker import Setup
from ringfence.linux import listeners

if TYPE_CHECKING:
    from ringfence.plan.spec import RemoteDockerSpec


def main(plan: RemoteDockerSpec) -> Callable[[], NoReturn]:
    return remote.serve(plan, partial(_set_up, plan))


def _set_up(plan: RemoteDockerSpec) -> Setup:
    if os.getpid() != 1:
        raise OSError(errno.EPERM, "the engine put a process of its own in the container")
    inspection.check_isolation(plan, os.open("/proc/self", os.O_PATH))
    folders = counters.open_folders(plan["controllers"])
    counters.check(folders, plan["cgroup_limits"])
    container.check_labels(plan["engine_labels"])
    setup = remote.prepare(plan, listeners.open_unrouted(*plan["ports"]), plan["seccomp"])
    return setup._replace(reporter=partial(counters.report, counters.read(folders), plan["tmpfs"]))
