"""The shim that confines one `runsc` on the host.

It is a fork of the fork server and pid 1 of its namespace, so everything ends when it does. The
root that runsc serves is built as `native`'s is. So the host's kernel holds gVisor itself to the
policy's paths, and no process of gVisor's sees anything else of the host.
"""

from __future__ import annotations

import errno
import marshal
import os
import sys
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import confine_steps, startup, wire
from ringfence.guest.descriptors import close_all_but
from ringfence.guest.signals import signal
from ringfence.linux import calls, passing, privilege
from ringfence.linux.proc import mountinfo

if TYPE_CHECKING:
    from ringfence.plan.spec import GvisorShimSpec, RunscLaunch

ROOT, SEED = "/rootfs", "/seed"
"""Where runsc finds the sandbox's root, and the way into a read-only workspace."""
STARTED = b"\0"
"""What the guest writes to standard error, once it can report its own failures."""

_NAMESPACES = calls.CLONE_NEWNS | calls.CLONE_NEWNET | calls.CLONE_NEWIPC | calls.CLONE_NEWUTS
_REMOUNT_BIND = 32 | 4096
_DETACH = 2
_MOST_SAID = 1 << 16


def start(
    plan: GvisorShimSpec,
    request: confine_steps.BoxRequest,
    channel: int,
    cgroups: list[int],
    expected: str,
) -> NoReturn:
    launch = plan["runsc"][bool(request.borrowed)]
    proc = os.open("/proc/self", os.O_PATH)
    tools = _clone_host_files({"runsc": plan["program"], "dev/null": os.devnull})
    sys.meta_path.clear()  # Among the sandbox's files, nothing may be imported.
    handles, workspace, space = confine_steps.enter_root(plan, request, proc)
    for_guest = marshal.dumps((launch["guest"], mountinfo(proc)), wire.MARSHAL_VERSION)
    _move_root_aside(launch, tools, workspace)
    handles += [("proc", os.open("/proc", os.O_RDONLY)), ("scratch", space)]
    if plan["host_user"]:
        privilege.become(*plan["host_user"])
    privilege.enter_user_namespace((0, 0), proc, _NAMESPACES)
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    privilege.filter_calls(plan["host_seccomp"])
    # The guest can't pass descriptors, so these go ahead of its READY.
    startup.announce(channel, handles, wire.NOTE)
    close_all_but([channel, *cgroups])
    output, theirs = os.pipe()
    line = _send_plan(for_guest, expected, channel)
    if not (runsc := os.fork()):
        _become_runsc(launch["argv"], line, theirs, cgroups)
    for fd in (line, theirs, *cgroups):
        os.close(fd)
    said = b""
    while more := os.read(output, _MOST_SAID):
        if STARTED in more:
            os.waitpid(runsc, 0)
            os._exit(0)
        said = (said + more)[-_MOST_SAID:]
    last = " ".join(os.fsdecode(said).splitlines()[-3:])
    raise OSError(errno.EIO, f"runsc: {last or 'it ended as it started'}")


def _clone_host_files(files: dict[str, str]) -> dict[str, int]:
    calls.unshare(calls.CLONE_NEWNS)
    calls.mount(None, "/", calls.MS_REC | calls.MS_PRIVATE)
    trees = {name: calls.clone_tree(calls.AT_FDCWD, path) for name, path in files.items()}
    for tree in trees.values():
        calls.restrict_tree(tree, calls.ATTR_RDONLY)
    return trees


def _move_root_aside(launch: RunscLaunch, tools: dict[str, int], workspace: int) -> None:
    """Enter a new root that has only runsc, its bundle, and the present root at `ROOT`."""
    calls.unshare(calls.CLONE_NEWNS)  # A second box may need the present one as it is.
    # No other box can put a link on the way to this folder.
    calls.mount("tmpfs", "/proc/sys", calls.MS_NOSUID, "mode=755,size=16m")
    os.chdir("/proc/sys")
    for folder in (ROOT, SEED, "/proc", "/dev", "/tmp"):
        os.mkdir(folder[1:])
    os.chmod("tmp", 0o1777)
    with open("config.json", "wb") as file:
        file.write(launch["config"])
    calls.mount("proc", "proc", calls.MS_NOSUID | calls.MS_NODEV | calls.MS_NOEXEC)
    for name, tree in tools.items():
        os.close(os.open(name, os.O_CREAT))
        _attach(tree, name)
    if launch["seeds"]:
        _attach(workspace, SEED[1:])
    os.chdir(ROOT[1:])
    calls.pivot_root("/proc/sys")
    os.chdir("/")
    # Through a /proc, runsc's file server could be led to the files of runsc's other processes.
    while calls.libc.umount2(os.fsencode(f"{ROOT}/proc"), _DETACH) == 0:
        pass
    if os.listdir(f"{ROOT}/proc"):
        raise OSError(errno.EPERM, "could not take /proc out of the sandbox's root")
    if launch["read_only"]:
        # runsc remounts it with only this flag, which fails if another is locked.
        calls.mount(None, ROOT, _REMOUNT_BIND | 1)


def _attach(tree: int, name: str) -> None:
    calls.attach_tree(tree, os.open(name, os.O_PATH))


def _send_plan(plan: bytes, expected: str, channel: int) -> int:
    """Returns the guest's end of the line.

    gVisor shuts down a socket that it has held, so the channel is given to a guest that has
    started, and is still the shim's to report on if none does.
    """
    ours, theirs = passing.pair()
    with open(calls.memfd_create("plan"), "wb") as file:
        file.write(plan)
        file.flush()
        passing.send(ours, expected, [channel, file.fileno()])
    ours.detach()
    return theirs.detach()


def _become_runsc(argv: list[str], line: int, output: int, cgroups: list[int]) -> NoReturn:
    try:
        for entry in cgroups:
            os.write(entry, b"0")
        for number, fd in enumerate((line, output, output)):
            os.dup2(fd, number)
        close_all_but([])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execve("/runsc", argv, {})
    except BaseException as error:
        os.write(2, os.fsencode(f"{error}\n"))
    finally:
        os._exit(1)
