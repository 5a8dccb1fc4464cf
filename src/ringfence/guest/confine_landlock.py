"""Turns a fork of the fork server into a guest confined by Landlock, seccomp and a supervisor."""

from __future__ import annotations

import _socket
import contextlib
import errno
import marshal
import os
import stat
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.guest import confine, process_list, programs
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import open_own_io
from ringfence.guest.signals import signal
from ringfence.guest.supervisor import serving
from ringfence.guest.supervisor.view import View, access_for
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, landlock, listeners, memory, notify, privilege

_CAP_SETPCAP = 8
_TERMINALS = landlock.READ_FILE | landlock.WRITE_FILE


def start_guest(fds: list[int], fork: Callable[[], int]) -> NoReturn:
    """`fds` are the channel, the cgroup entries, a file with the plan, and any rulesets."""
    channel = fds[0]
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        expected, count = marshal.loads(os.read(channel, 4096))
        cgroups, (plan_file, *rulesets) = fds[1 : 1 + count], fds[1 + count :]
        plan = marshal.loads(os.pread(plan_file, os.fstat(plan_file).st_size, 0))
        confine.close_all_but([channel, *cgroups, *rulesets])
        os.setsid()
        calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
        io = open_own_io()
        serving.load(plan)
        _give_up_privilege(plan["host_user"])
        view = View.revive(plan["view"])
        handles = [(f"{os.getpid()}", calls.pidfd_open(os.getpid()))]
        if not rulesets:
            rulesets = _rulesets(plan, view)
            handles += [("ruleset", os.dup(fd)) for fd in rulesets]
        landlock.enter(rulesets[0])
        wall, tally = _JobWall(plan, rulesets[1]), calls.memfd_create("tally")
        supervisor = _supervisor(plan, view, tally, handles)
        confine.announce(channel, handles)
        real_cwd = view.alias(os.fsencode(plan["cwd"]))
        setup = Setup(
            env=plan["env"],
            cwd=plan["cwd"],
            real_cwd=real_cwd,
            scripts=plan["scripts"],
            workspace=os.open(real_cwd or plan["cwd"], os.O_PATH),
            io=io,
            cgroups=cgroups,
            rlimits=plan["rlimits"],
            seal=wall.seal,
            observer=supervisor,
            allow_only=programs.allow_only,
            fork=fork,
            fence=wall.fence,
            connect_inside=supervisor.loopback.connect_own if supervisor.loopback else None,
            seeds_apart=bool(plan["seed"]),
            vacated=lambda: os.pwrite(tally, b"\1", 8),
        )
        Agent(setup, channel, expected).serve()
    except Become:
        raise
    except BaseException as error:
        confine.refuse(channel, error)


def check_host() -> None:
    """Raise unless a guest could list and read its descendants. Runs once, in the fork server."""
    hold, release = os.pipe()
    if not (pid := os.fork()):
        os.close(release)
        os.read(hold, 1)
        os._exit(0)
    try:
        if pid not in process_list.children(os.getpid()):
            raise OSError(errno.ENOSYS, "/proc doesn't list a process's children")
        memory.read(pid, id(pid), 1)
    finally:
        os.close(hold)
        os.close(release)
        os.waitpid(pid, 0)


def _give_up_privilege(user: tuple[int, int] | None) -> None:
    if held := privilege.capabilities():
        # With no_new_privs, a bounding set that can't be emptied gives nothing back.
        if held >> _CAP_SETPCAP & 1:
            privilege.empty_bounding_set()
        if user:
            privilege.become(*user)
        privilege.drop_capabilities()
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)


def _rulesets(plan: dict[str, Any], view: View) -> list[int]:
    """The guest's, and the narrower one for its jobs.

    Only the guest's has scopes, so that jobs can signal and connect to each other.
    """
    version = plan["landlock"]
    ours = landlock.Ruleset(version, scoped=True)
    theirs = landlock.Ruleset(version, scoped=False, tcp=plan["network"] == "host")
    narrow = view.rules()
    wide = {
        path: access_for(rights) for path, rights in {**view.path_rules, **plan["seed"]}.items()
    }
    wide[b"/proc"] = landlock.READ | landlock.WRITE_FILE * memory.THROUGH_PROC
    wide[plan["listings"]] = landlock.WRITE
    wide.update({plan["private"]["folder"]: landlock.WRITE} if plan["private"] else {})
    wide.update(dict.fromkeys((b"/dev/pts", os.path.realpath(b"/dev/ptmx")), _TERMINALS))
    wide.update({path: wide.get(path, 0) | landlock.CONNECT for path in plan["sockets"]})
    for path in {*narrow, *wide}:
        _add_rules(path, [(ours, wide.get(path, 0)), (theirs, narrow.get(path, 0))])
    return [ours.fd, theirs.fd]


def _add_rules(path: bytes, wanted: list[tuple[landlock.Ruleset, int]]) -> None:
    try:
        # Another sandbox may have put a link in the way since the path was chosen.
        fd = calls.locate(calls.AT_FDCWD, os.fsdecode(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            return
        raise
    is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
    for ruleset, access in wanted:
        ruleset.allow(fd, access, is_folder)
    os.close(fd)


def _supervisor(
    plan: dict[str, Any], view: View, tally: int, handles: list[tuple[str, int]]
) -> serving.Supervisor:
    """Make it, and add to `handles` the host's ends of what it uses."""
    proxy = []
    if plan["network"] == "proxy":
        ends = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        proxy = [end.detach() for end in ends]
    if plan["tools"]:
        os.chdir(plan["scripts"])  # The whole path may be too long for a socket.
        handles.append(("tools", listeners.open_local(os.path.basename(plan["tools"]))))
        os.chdir("/")
        plan["sockets"].append(os.fsencode(plan["tools"]))
    supervisor = serving.Supervisor(plan, view, tally, proxy[0] if proxy else None)
    handles.append(("tally", os.dup(tally)))
    if supervisor.lookups:
        handles += [("network", fd) for fd in (supervisor.lookups.resolver, *proxy[1:])]
    return supervisor


class _JobWall:
    """Each worker calls `fence` and then `seal`."""

    def __init__(self, plan: dict[str, Any], ruleset: int) -> None:
        self._plan, self._ruleset, self._label = plan, ruleset, b"j"

    def fence(self, seeds: bool) -> None:
        if seeds:
            wider = landlock.Ruleset(self._plan["landlock"], scoped=False, tcp=False)
            for path, access in serving.seeding_view(self._plan).rules().items():
                _add_rules(path, [(wider, access)])
            self._ruleset, self._label = wider.fd, serving.SEEDER
        landlock.enter(self._ruleset)

    def seal(self, outbox: int) -> None:
        calls.prctl(calls.PR_SET_DUMPABLE, 1)
        calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
        first, *others = self._plan["seccomp"]
        notify.enrol(first, outbox, self._label)
        for program in others:
            privilege.filter_calls(program)


def end_strays(guests: set[int]) -> None:
    """In the fork server: reap, and end what a guest that was killed has left to it."""
    has_strays = False
    while True:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                has_strays |= bool(ended[1])
                guests.discard(ended[0])
        # With no supervisor they can't fork, so this comes to an end.
        strays = set(process_list.children(os.getpid())) - guests if has_strays else set()
        if not strays:
            return
        for pid in strays:
            os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
