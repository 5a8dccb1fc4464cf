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
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.gvisor import process_list as sentry
from ringfence.backends.gvisor.agent import REPORT, REQUEST, GvisorAgent
from ringfence.guest import process_list, tree, wire
from ringfence.guest.files import outbound
from ringfence.guest.python import preload, script
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import Tunnel
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, listeners, passing, privilege
from ringfence.safefs import folders

_STARTED = b"\0"
_DETACH = 2
_READ_ONLY = 1
_NOBODY = 65534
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
        setup = _settle_in(marshal.loads(plan))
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


def _settle_in(plan: dict[str, Any]) -> Setup:
    """The wall, in order."""
    if os.getpid() != 1 or tree.mark is not sentry.mark:
        raise OSError(errno.EPERM, "this runsc's kernel is not one that ringfence knows")
    workspace = os.open(plan["seed"] or plan["cwd"], os.O_PATH)
    if plan["seed"]:
        calls.check(calls.libc.umount2(plan["seed"].encode(), _DETACH), "umount")
    network = listeners.open_emulated(plan["network"], *plan["ports"])
    tunnel = Tunnel(network, listeners.open_local(plan["tools"]) if plan["tools"] else None)
    io = os.open("/proc/self/io", os.O_RDONLY)
    _close_devices()
    _become(*plan["user"])
    privilege.empty_bounding_set()
    privilege.drop_capabilities()
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if problem := preload.import_modules(plan["preload"]):
        raise ImportError(f"preload: can't import {problem}")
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
        seal=partial(_seal, plan["seccomp"]),
        observer=None,
        allow_only=None,
        fork=os.fork,
        python=plan["python"],
        tunnel=tunnel,
        reporter=_report,
    )


def _close_devices() -> None:
    """The jobs will be root's in all but name, as the sandbox's files are."""
    for path in filter(os.path.exists, ("/dev/fuse", "/dev/net/tun")):
        os.unlink(path)
    # No device would open if /dev were mounted read-only.
    for path in filter(os.path.exists, ("/dev", "/dev/net")):
        os.chown(path, _NOBODY, _NOBODY)
        os.chmod(path, 0o755)


def _become(uid: int, gid: int) -> None:
    own = os.open("/proc/1", os.O_PATH)
    calls.mount("tmpfs", "/proc/1", _READ_ONLY, "mode=0")  # gVisor shows it to any process.
    calls.unshare(calls.CLONE_NEWUSER)
    calls.write_file("uid_map", b"%d 0 1" % uid, own)
    calls.write_file("gid_map", b"%d 0 1" % gid, own)
    os.close(own)
    if (os.getuid(), os.getgid()) != (uid, gid):
        raise OSError(errno.EPERM, "the id map did not apply")


def _seal(programs: list[bytes], outbox: int) -> None:
    for program in programs:
        privilege.filter_calls(program)
    privilege.become_traceable()


def _report(request: bytes) -> bytes:
    if kills := bool(request and REQUEST.unpack(request)[1]):
        sizes = [(_resident(pid), pid) for pid in process_list.members()]
        if sizes:
            with contextlib.suppress(ProcessLookupError):  # Its parent may just have reaped it.
                os.kill(max(sizes)[1], signal.SIGKILL)
    calls.libc.sysinfo(_system)
    (tasks,) = struct.unpack_from("H", _system, 80)
    return REPORT.pack(max(0, tasks - 1), kills)


def _resident(pid: int) -> int:
    pages = process_list.read(f"/proc/{pid}/statm").split()
    return int(pages[1]) if pages else 0
