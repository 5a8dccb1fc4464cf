"""The guest on gVisor's kernel. It starts as root there, with the shim as standard input."""

from __future__ import annotations

import _socket
import contextlib
import ctypes
import errno
import marshal
import os
import struct
import sys
from functools import partial
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.backends.gvisor import process_list
from ringfence.backends.gvisor.agent import REQUEST, GvisorAgent
from ringfence.backends.reports import Report
from ringfence.guest import confine, startup, tree, wire
from ringfence.guest.files import outbound
from ringfence.guest.python import preload, script
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import GuestTunnel
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, passing, proc
from ringfence.safefs import folders

if TYPE_CHECKING:
    from ringfence.plan.spec import GvisorGuestSpec

_STARTED = b"\0"
_KERNEL_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # gVisor's, in every release
_system = ctypes.create_string_buffer(256)


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    line, shim = _socket.socket(fileno=os.dup(0)), os.dup(2)
    preload.silence()
    expected, (channel, plan_file) = passing.receive(line)
    line.close()
    try:
        os.set_blocking(channel, True)
        with open(plan_file, "rb") as file:
            file.seek(0)
            plan, folders.mountinfo = marshal.loads(file.read())
        outbound.kernel_tells_holes = False
        setup = _set_up(marshal.loads(plan))
        script.rehearse()
        script.freeze()
        os.write(shim, _STARTED)
        os.close(shim)
        write_all(channel, wire.frame(wire.READY))
        GvisorAgent(setup, channel, expected).serve()
    except Become as worker:
        return worker.job
    except BaseException as error:
        try:
            write_all(channel, wire.frame(wire.FAILED, 0, os.fsencode(f"{error}")))
        finally:
            os._exit(1)


def _set_up(plan: GvisorGuestSpec) -> Setup:
    if os.getpid() != 1 or os.uname().version != _KERNEL_VERSION:
        raise OSError(errno.EPERM, "this runsc's kernel is not one that ringfence knows")
    tree.table = process_list
    handles, workspace, io = confine.gvisor(plan)
    tunnel = GuestTunnel(handles)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    startup.import_preloads(plan["preload"])
    if plan["python"]:
        sys.meta_path.clear()  # Jobs can write an image's root, so no module may come from it.
    return Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        scripts=plan["scripts"],
        workspace=workspace,
        io=io,
        cgroups=[],
        rlimits=plan["rlimits"],
        restrict=partial(confine.filtered_job, plan["seccomp"]),
        observer=None,
        allow_only=None,
        fork=os.fork,
        python=plan["python"],
        tunnel=tunnel,
        reporter=_report,
    )


def _report(request: bytes) -> bytes:
    """Count the tasks. If the host asks, first kill the largest process, as an OOM killer would."""
    if kills := bool(request and REQUEST.unpack(request)[1]):
        sizes = [(_resident(pid), pid) for pid in process_list.members()]
        if sizes:
            with contextlib.suppress(ProcessLookupError):  # Its parent may just have reaped it.
                os.kill(max(sizes)[1], signal.SIGKILL)
    calls.libc.sysinfo(_system)
    (tasks,) = struct.unpack_from("H", _system, 80)
    return Report(tasks=max(0, tasks - 1), memory_kills=kills).pack()


def _resident(pid: int) -> int:
    pages = proc.read(f"{pid}/statm").split()
    return int(pages[1]) if pages else 0
