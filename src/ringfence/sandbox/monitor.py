"""Keeps a sandbox's resource limits from outside, on the loop's thread in the caller's process.

`Monitor` samples the box's counters and stops the runs that pass a limit. `Throttle` pauses the
box to keep its rates, and `Lifetime` ends it in time. While no process in a box runs, sampling
stops, and an idle watcher with one timer for all such boxes takes over.

Call everything that isn't a coroutine with the loop's lock held.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.backends.box import Sample
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.platform import portable
from ringfence.policy import Policy, RunLimits
from ringfence.sandbox.connection import Connection
from ringfence.sandbox.reporter import Reporter

if TYPE_CHECKING:
    from ringfence.sandbox.run import Run


WARNING_SHARE = 0.8
# A tree that is at its process limit for this long, and keeps forking, is a fork bomb.
BOMB_TIME = 0.4
_BOMB_REFUSALS = 4
_BOMB_CPU_TIME = 0.1  # seconds; many clock ticks, so that a stray one ends no idle tree
_BURST_TIME = 0.002  # how long a writer under `disk_rate` goes unwatched
_RULES = ("allow_commands", "allow_imports")
_DISK_SLACK = 1 << 30
_SCRIPT_ROOM = 1 << 16  # bytes, for the script of a run that only deletes
_SLOWEST = 25  # times the box's sampling interval, while no process in it runs
_STILL_TIME = 1.0  # seconds until sampling stops; by then a sample's slow parts were read again
_BURST = 0.1  # seconds of a rate's unused allowance that may be saved up

Wake = Callable[[], None]

_idle: dict[float, dict[Wake, Callable[[], bool]]] = {}  # by the seconds between checks


class Monitor:
    def __init__(
        self, connection: Connection, policy: Policy, reporter: Reporter, *, is_elevated: bool
    ) -> None:
        self.connection = connection
        self.policy = policy
        self.runs: list[Run] = []
        self.sample = Sample()
        self.peak_memory = 0
        self.throttle = Throttle(connection, policy)
        self.redactor = reporter.redactor
        self.is_elevated = is_elevated
        self.repl_count = self._written_at_survey = self._disk_excused = 0
        self.surveying = False
        self.reporter = reporter
        self._warned: set[str] = set()
        self._timer: loop.Timer | None = None
        self._interval = connection.box.interval
        self._calm = self.sample
        self._crowded: tuple[float, Sample] | None = None
        self._has_moved: Callable[[], bool] | None = None
        self._still_at = self._longest_poll = 0.0
        self._is_idle = False

    def enforced(self, limits: RunLimits) -> dict[str, str]:
        """The back end's mechanisms, plus the limits that the caller's process keeps."""
        own = zip(
            ("timeout", "cpu_time", "output", "lifetime"),
            (*limits[:3], self.policy.lifetime),
            strict=True,
        )
        policy = self.policy
        checked = {name: "check" for name in _RULES if getattr(policy, name) is not None}
        checked |= {n: "check" for n in ("deny_patterns", "restricted") if getattr(policy, n)}
        if policy.allow_commands is not None and self.connection.blueprint.confines_programs:
            checked["allow_commands"] = "landlock"
        proxied = checked | {
            name: "proxy" for name in ("secrets", "bandwidth") if getattr(self.policy, name)
        }
        return (
            self.connection.blueprint.enforced
            | proxied
            | {name: "monitor" for name, limit in own if limit}
        )

    def add(self, run: Run) -> Sample:
        """Watch `run` from now on, and return the counters that it starts from."""
        # A REPL process that waits for a request changes no counter.
        if self.runs or self.sample.tasks > self.repl_count:
            self.refresh()
        run.alone = not self.runs and not self.sample.tasks
        for other in self.runs:
            other.alone = False
        if not self.runs:
            self.connection.box.begin_run()
        self.runs.append(run)
        self._interval = self.connection.box.interval
        self._leave_idle()
        return self.sample

    def refresh(self) -> Sample:
        """Take a sample, pass it to each run, and act on the limits of the whole sandbox."""
        if self.connection.closed:
            return self.sample
        try:
            before, now = self.sample, self.connection.box.sample()
        except OSError as error:
            raise SandboxError(f"could not measure the sandbox: {error}") from None
        self.sample = now
        self.peak_memory = max(self.peak_memory, now.memory, now.peak_memory)
        policy = self.policy
        if now.memory_kills > before.memory_kills:
            self.warn("memory", policy.memory or 0, policy.memory, self._warned)
        self.warn("memory", max(now.memory, now.peak_memory), policy.memory, self._warned)
        self.warn("disk", now.disk, policy.disk, self._warned)
        tasks = policy.processes if now.refused_tasks else now.tasks if now.tasks > 1 else 0
        self.warn("processes", tasks or 0, policy.processes, self._warned)
        # What is already on disk may stay, so that a later run can delete it.
        is_over = policy.disk is not None and now.disk > policy.disk
        self._disk_excused = min(self._disk_excused, now.disk + _SCRIPT_ROOM) if is_over else 0
        overflowing = is_over and now.disk > max(before.disk, self._disk_excused)
        for run in list(self.runs):
            run.observe(now)
        if overflowing:
            self._disk_excused = now.disk + _SCRIPT_ROOM
            self._stop_writers(now.disk)
        counted_here = self.connection.blueprint.enforced.get("processes") == "monitor"
        if counted_here and now.tasks > (policy.processes or now.tasks):
            self._stop_crowd()  # On this back end, no kernel limit refuses the forks.
        return now

    def _stop_writers(self, used: int) -> None:
        """The writer is unknown, so stop the foreground runs first, and then everything."""
        foreground = [run for run in self.runs if not run.in_background]
        everything = not foreground or used > 2 * (self.policy.disk or 0) + _DISK_SLACK
        for run in list(self.runs) if everything else foreground:
            run.stop("disk")
        if everything:
            self.connection.send(wire.KILL_ALL)
        if (
            self.connection.box.has_own_kernel
            and used > 4 * (self.policy.disk or 0) + 2 * _DISK_SLACK
        ):
            self.connection.fail("the sandbox went on writing past its disk limit, and was ended")

    def needs_survey(self, written: int) -> bool:
        """Whether the disk must be measured as a run ends, with `written` bytes sent to it so far.

        The box goes by free space, in which somebody's deletions can hide a burst.
        """
        unseen = self.sample.disk + written - self._written_at_survey
        by_walking = self.connection.blueprint.enforced.get("disk") == "monitor"
        if (
            by_walking
            and written > self._written_at_survey
            and unseen >= WARNING_SHARE * (self.policy.disk or 0)
        ):
            self._written_at_survey = written
            return True
        return self.connection.box.survey_due(final=True)

    def warn(self, limit: str, current: float, most: float | None, warned: set[str]) -> None:
        if most is not None and current >= WARNING_SHARE * most and limit not in warned:
            warned.add(limit)
            self.reporter.emit("limit.warning", limit=limit, current=current, max=most)

    def schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self.connection.problem or not (self.runs or self.sample.tasks):
            return self._leave_idle()
        now, routine = time.monotonic(), math.inf if self._is_idle else self._interval
        wait = min([routine, *(run.next_poll() - now for run in self.runs)])
        if wait < math.inf:
            self._timer = loop.later(max(wait, 0.001), self._poll)

    def _leave_idle(self) -> None:
        if self._is_idle:
            self._is_idle, self._has_moved = False, None
            _unwatch_idle(self._poll)

    def _become_idle_if_still(self, interval: float, started: float) -> None:
        """A sample can't change while no process runs, so the idle watcher then takes over."""
        if started < self._still_at or self.surveying or self.connection.problem:
            return
        if self._has_moved and not self._has_moved():
            self._is_idle = True
            return _watch_idle(interval, self._has_moved, self._poll)
        self._has_moved = self.connection.box.activity_check(self.sample.tasks)
        self._still_at = time.monotonic() + _STILL_TIME + 20 * self._longest_poll

    def _poll(self) -> None:
        self._leave_idle()
        started, before = time.monotonic(), self.sample
        try:
            now = self.refresh()
        except Exception as error:
            # An unwatched sandbox would have no limits.
            return self.connection.fail(f"the sandbox could not be watched, and was ended: {error}")
        self._longest_poll = max(self._longest_poll, time.monotonic() - started)
        busy = now.cpu_time > before.cpu_time
        self._check_for_fork_bomb(now, started)
        was_paused = self.throttle.paused
        self.throttle.apply(now)
        for run in list(self.runs):
            run.check_time(started)
        may_write = busy or self.connection.box.has_own_kernel
        if may_write and not self.surveying and self.connection.box.survey_due(final=False):
            self.surveying = True
            loop.in_background(self._survey)
        base = self.connection.box.interval
        if self.policy.disk_rate and (busy or was_paused) and not self.throttle.paused:
            self._interval = _BURST_TIME
        elif busy or was_paused or self.throttle.paused or self._crowded:
            self._interval = base
        else:
            slowest = base * (2 if self.runs and self.connection.box.polices_memory else _SLOWEST)
            self._interval = min(self._interval * 1.5, slowest)
            if self._interval == slowest:
                self._become_idle_if_still(slowest, started)
        # However many processes there are, sampling takes at most a fifth of the time.
        self._interval = max(self._interval, 4 * (time.monotonic() - started))
        self.schedule()

    def _survey(self) -> None:
        try:
            self.connection.box.survey()
        finally:
            with loop.lock:
                self.surveying = False
                self.refresh()

    def _check_for_fork_bomb(self, sample: Sample, now: float) -> None:
        limit = self.policy.processes
        if limit is None or limit < _BOMB_REFUSALS or sample.tasks < limit * 3 // 4:
            self._crowded = None
            self._calm = sample
            return
        if self._crowded is None:
            self._crowded = now, sample
        since, first = self._crowded
        if now - since < BOMB_TIME:
            return
        if sample.refused_tasks is not None:
            refused = sample.refused_tasks - (self._calm.refused_tasks or 0)
            bomb = refused >= max(_BOMB_REFUSALS, limit // 8)
        else:
            # With no count of refusals, a bomb is a full sandbox that spins in the kernel or prints
            # that a fork was refused.
            cpu = sample.cpu_time - first.cpu_time
            least = (now - since) / 10
            if sample.is_replicating:  # One that pauses between tries takes little of a fast CPU.
                least = min(least, max(_BOMB_CPU_TIME, (now - since) / 50))
            spinning = cpu > least and sample.kernel_time - first.kernel_time > cpu / 5
            complains = any(run.complains_of("processes") for run in self.runs)
            bomb = sample.tasks >= limit and (complains or spinning)
        if bomb:
            self._crowded, self._calm = None, sample
            self._stop_crowd()

    def _stop_crowd(self) -> None:
        self.connection.send(wire.KILL_LARGEST)
        for run in list(self.runs):
            run.blame("processes")


class Throttle:
    """Holds a sandbox to `disk_rate`, and to `cpus` where no cgroup does, by pausing it."""

    def __init__(self, connection: Connection, policy: Policy) -> None:
        self.paused = False
        self._connection = connection
        self._cpus = policy.cpus if connection.blueprint.enforced.get("cpus") == "monitor" else None
        self._rate = policy.disk_rate
        self._cpu_time = 0.0
        self._written = self._written_by_ended = 0
        self._cpu_paid_at = self._disk_paid_at = 0.0

    @property
    def disk_debt(self) -> float:
        """Seconds until what was written is within the rate."""
        return max(0.0, self._disk_paid_at - time.monotonic())

    def charge(self, sample: Sample, written_by_ended: int = 0) -> None:
        floor = time.monotonic() - _BURST
        if self._cpus:
            cost = (sample.cpu_time - self._cpu_time) / self._cpus
            self._cpu_time = sample.cpu_time
            self._cpu_paid_at = max(self._cpu_paid_at, floor) + cost
        if self._rate:
            self._written_by_ended = max(self._written_by_ended, written_by_ended)
            written = max(self._written, sample.written + self._written_by_ended)
            cost = (written - self._written) / self._rate
            self._written = written
            self._disk_paid_at = max(self._disk_paid_at, floor) + cost

    def apply(self, sample: Sample) -> None:
        if not (self._cpus or self._rate):
            return
        self.charge(sample)
        in_debt = max(self._cpu_paid_at, self._disk_paid_at) > time.monotonic()
        # Pausing is repeated, for processes that have started or been continued since.
        if in_debt or self.paused:
            self._connection.send(wire.PAUSE if in_debt else wire.RESUME)
        self.paused = in_debt


class Lifetime:
    """Keeps the policy's `lifetime`: warns as it nears its end, and then calls `expire`."""

    def __init__(self, monitor: Monitor, opened_at: float, expire: Callable[[], None]) -> None:
        self.opened_at = opened_at
        self._monitor, self._expire = monitor, expire
        self._timers: list[loop.Timer] = []
        self._pauses = 0
        self._paused_at = self._closed_at = 0.0
        self._count_down()

    def age(self) -> float:
        return (self._closed_at or time.monotonic()) - self.opened_at

    def close(self) -> None:
        self._closed_at = self._closed_at or time.monotonic()
        self._cancel_timers()

    async def pause_for(self, work: Callable[[], None]) -> None:
        """Do a back end's one-time `work`, which may block, with the clock stopped."""
        with loop.lock:
            if not self._pauses:
                self._paused_at = time.monotonic()
                self._cancel_timers()
            self._pauses += 1
        try:
            await waiting.offload(work)
        finally:
            with loop.lock:
                self._pauses -= 1
                if not (self._pauses or self._closed_at):
                    self.opened_at += time.monotonic() - self._paused_at
                    self._count_down()

    def _count_down(self) -> None:
        if lifetime := self._monitor.policy.lifetime:
            spent, early = self.age(), WARNING_SHARE * lifetime
            warn = partial(self._monitor.warn, "lifetime", early, lifetime, set())
            self._timers = [
                loop.later(early - spent, warn),
                loop.later(lifetime - spent, self._expire),
            ]

    def _cancel_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()


# The idle watcher


def _watch_idle(interval: float, has_moved: Callable[[], bool], wake: Wake) -> None:
    """Call `has_moved` every `interval` seconds, and `wake` the first time that it is true."""
    if interval not in _idle:
        _idle[interval] = {}
        loop.later(interval, partial(_check_idle, interval))
    _idle[interval][wake] = has_moved


def _unwatch_idle(wake: Wake) -> None:
    for watched in _idle.values():
        watched.pop(wake, None)


def _check_idle(interval: float) -> None:
    watched = _idle[interval]
    for wake in [wake for wake, has_moved in watched.items() if has_moved()]:
        if watched.pop(wake, None):
            loop.guarded(wake)
    if watched:
        loop.later(interval, partial(_check_idle, interval))
    else:
        del _idle[interval]


portable.after_fork(_idle.clear)
