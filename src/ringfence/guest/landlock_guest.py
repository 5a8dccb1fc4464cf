"""The start of a `landlock` guest: a fork of the fork server, with no namespace of its own.

Landlock confines the guest, and a narrower ruleset each job. The guest is also the supervisor,
which answers the jobs' seccomp notifications.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.guest import confine, programs, startup
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_all_but, open_own_io
from ringfence.guest.signals import signal
from ringfence.guest.supervisor import serving
from ringfence.guest.supervisor.view import View, access_for
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, landlock, listeners, memory, passing, proc

if TYPE_CHECKING:
    from ringfence.guest.confine_steps import Handles
    from ringfence.guest.supervisor.spec import SupervisorPlan
    from ringfence.plan.spec import LandlockSpec

_TERMINALS = landlock.READ_FILE | landlock.WRITE_FILE


def start(fds: list[int], fork: Callable[[], int]) -> NoReturn:
    """`fds` are the channel, the cgroup entries, a file with the plan, and layers for jobs."""
    channel = fds[0]
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        expected, count = marshal.loads(os.read(channel, 4096))
        cgroups = fds[1 : 1 + count]
        plan: LandlockSpec = passing.read_plan(fds[1 + count])
        layers = fds[2 + count :]
        close_all_but([channel, *cgroups, *layers])
        Agent(_set_up(plan, channel, cgroups, layers, fork), channel, expected).serve()
    except Become:
        raise
    except BaseException as error:
        startup.refuse(channel, error)


def _set_up(
    plan: LandlockSpec, channel: int, cgroups: list[int], layers: list[int], fork: Callable[[], int]
) -> Setup:
    """Confine the guest, and tell the host that it is ready."""
    os.setsid()
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    io = open_own_io()
    serving.load(plan["supervisor"])
    view = View.revive(plan["supervisor"]["view"])
    if view.above_installed and not layers:  # With no room for a descriptor, the kernel drops it.
        raise OSError(errno.EMFILE, "the ruleset for Python's files did not arrive")
    for_jobs = confine.landlock_only(plan, lambda: _rulesets(plan["supervisor"], view))
    handles = [(f"{os.getpid()}", calls.pidfd_open(os.getpid()))]
    jobs, refusals = _JobConfinement(plan, [for_jobs, *layers]), calls.memfd_create("refusals")
    supervisor = _supervisor(plan, view, refusals, handles)
    startup.announce(channel, handles)
    real_cwd = view.alias(os.fsencode(plan["cwd"]))
    return Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        real_cwd=real_cwd,
        scripts=plan["scripts"],
        workspace=os.open(real_cwd or plan["cwd"], os.O_PATH),
        io=io,
        cgroups=cgroups,
        rlimits=plan["rlimits"],
        restrict=jobs.restrict,
        observer=supervisor,
        allow_only=programs.allow_only,
        fork=fork,
        enter_landlock=jobs.enter_landlock,
        connect_inside=supervisor.loopback.connect_own if supervisor.loopback else None,
        seeds_apart=bool(plan["supervisor"]["seed"]),
    )


def check_host() -> None:
    """Raise unless a guest could list and read its descendants. Runs once, in the fork server."""
    hold, release = os.pipe()
    if not (pid := os.fork()):
        os.close(release)
        os.read(hold, 1)
        os._exit(0)
    try:
        if pid not in proc.children(os.getpid()):
            raise OSError(errno.ENOSYS, "/proc doesn't list a process's children")
        memory.read(pid, id(pid), 1)
    finally:
        os.close(hold)
        os.close(release)
        os.waitpid(pid, 0)


def _rulesets(plan: SupervisorPlan, view: View) -> tuple[int, int]:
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
        landlock.add_rules(path, [(ours, wide.get(path, 0)), (theirs, narrow.get(path, 0))])
    return ours.fd, theirs.fd


def _supervisor(
    plan: LandlockSpec, view: View, refusals: int, handles: Handles
) -> serving.Supervisor:
    """Make the supervisor, and add to `handles` the host's ends of what it uses.

    `refusals` is a file in which the supervisor counts refused forks, for the host to read.
    """
    proxy = []
    if plan["network"] == "proxy":
        proxy = [end.detach() for end in passing.pair()]
    if plan["tools"]:
        os.chdir(plan["scripts"])  # The whole path may be too long for a socket.
        handles.append(("tools", listeners.open_local(os.path.basename(plan["tools"]))))
        os.chdir("/")
        plan["supervisor"]["sockets"].append(os.fsencode(plan["tools"]))
    supervisor = serving.Supervisor(plan["supervisor"], view, refusals, proxy[0] if proxy else None)
    handles.append(("refusals", os.dup(refusals)))
    if supervisor.lookups:
        handles += [("network", fd) for fd in (supervisor.lookups.resolver, *proxy[1:])]
    return supervisor


class _JobConfinement:
    """Each worker calls `enter_landlock` and then `restrict`, on its own copy of this object."""

    def __init__(self, plan: LandlockSpec, rulesets: list[int]) -> None:
        self._plan, self._rulesets, self._role = plan, rulesets, b"j"

    def enter_landlock(self, seeds: bool) -> None:
        """The job that `seeds` a read-only workspace gets a ruleset that lets it write there."""
        if seeds:
            wider = landlock.Ruleset(self._plan["landlock"], scoped=False, tcp=False)
            for path, access in serving.seeding_view(self._plan["supervisor"]).rules().items():
                landlock.add_rules(path, [(wider, access)])
            self._rulesets, self._role = [wider.fd], serving.SEEDER
        for ruleset in self._rulesets:
            landlock.enter(ruleset)

    def restrict(self, outbox: int) -> None:
        confine.landlock_job(self._plan["seccomp"], self._role, outbox)


def end_orphans(guests: set[int]) -> None:
    """In the fork server: reap guests, and kill the processes that a killed guest has orphaned."""
    has_orphans = False
    while True:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                has_orphans |= bool(ended[1])
                guests.discard(ended[0])
        # With no supervisor they can't fork, so this comes to an end.
        orphans = set(proc.children(os.getpid())) - guests if has_orphans else set()
        if not orphans:
            return
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
