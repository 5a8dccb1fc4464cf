"""Finds the processes of one job among all those in the sandbox, and ends them. Runs in the guest.

A job's processes all carry its tag. A REPL is one job that serves many requests. The processes of
its present request are those that `repl`, its first process, has started since the pid `after`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Protocol

from ringfence.guest import process_list
from ringfence.guest.signals import signal

_ROUNDS_BEFORE_STOPPING = 3
_MOST_ROUNDS = 100


class Status(Protocol):
    @property
    def parent(self) -> int: ...
    @property
    def is_running(self) -> bool: ...
    @property
    def threads(self) -> int: ...
    @property
    def cpu_time(self) -> float: ...


class ProcessTable(Protocol):
    """What one kernel tells of the sandbox's processes. `process_list` is Linux's."""

    def mark(self, tag: int) -> None: ...
    def adopt(self, pid: int, tag: int) -> None: ...
    def tag_of(self, pid: int) -> int: ...
    def is_empty(self) -> bool: ...
    def last_pid(self) -> int: ...
    def reap(self, flags: int) -> tuple[int, int, int, float, int] | None: ...
    def members(self) -> Iterator[int]: ...
    def status(self, pid: int) -> Status | None: ...


table: ProcessTable = process_list
"""A guest on gVisor or macOS replaces it before its first job."""


def signal_all(number: int) -> None:
    """Signal every process in the sandbox, so that no fork slips past."""
    # Anywhere but in a pid namespace of our own, -1 would reach all of the user's processes.
    if os.getpid() != 1:
        return _signal_descendants(number)
    try:  # noqa: SIM105
        os.kill(-1, number)
    except ProcessLookupError:
        pass


def _signal_descendants(number: int) -> None:
    done: set[int] = set()
    for _ in range(_MOST_ROUNDS):
        before = len(done)
        # Each is signalled before its children are listed, so a dying one adds no more.
        for pid in table.members():
            if pid not in done:
                done.add(pid)
                _send(pid, number)
        if len(done) == before:
            break


def _send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def end_all() -> None:
    """Before the guest leaves: with no pid namespace, nothing else would end its descendants."""
    while os.getpid() != 1 and not table.is_empty():
        signal_all(signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            pass  # On macOS, orphans are not ours.
        time.sleep(0.0002)


def cpu_by_tag() -> dict[int, float]:
    """CPU seconds of the processes that exist, and of the children that they waited for."""
    used: dict[int, float] = {}
    for pid, found in _processes():
        tag = table.tag_of(pid)
        used[tag] = used.get(tag, 0.0) + found.cpu_time
    return used


def largest() -> int:
    """The tag of the job with the most threads."""
    threads = {0: 0}
    for pid, found in _processes():
        tag = table.tag_of(pid)
        threads[tag] = threads.get(tag, 0) + found.threads * (tag > 0)
    return max(threads, key=threads.__getitem__)


def cpu_of_others(tag: int, repl: int, after: int) -> float:
    """CPU seconds of the processes that are neither `repl` nor part of its present request."""
    processes = dict(_processes())
    own = {repl, *_select(processes, tag, repl, after)}
    return sum(found.cpu_time for pid, found in processes.items() if pid not in own)


def kill(tag: int, repl: int = 0, after: int = 0) -> None:
    """End every process of one job, and return when none of them runs.

    With `repl`, only those that it has started since the pid `after`.
    """
    rounds = 0
    while True:
        before = table.last_pid()
        # Where pids are shared with the host, they move for other reasons; look twice instead.
        if not _kill_those_seen(tag, repl, after) and (
            table.last_pid() == before
            or (os.getpid() != 1 and not _kill_those_seen(tag, repl, after))
        ):
            break
        rounds += 1
        if rounds == _ROUNDS_BEFORE_STOPPING:
            # Something forks faster than we look, so hold everything still for a moment.
            signal_all(signal.SIGSTOP)
        os.sched_yield()
    if rounds >= _ROUNDS_BEFORE_STOPPING:
        signal_all(signal.SIGCONT)


def interrupt(tag: int, repl: int, after: int, number: int = signal.SIGINT) -> None:
    """Send SIGINT to `repl`, and `number` to what it has started since the pid `after`."""
    for pid in (repl, *_select(dict(_processes()), tag, repl, after)):
        _send(pid, signal.SIGINT if pid == repl else number)


def _select(processes: dict[int, Status], tag: int, repl: int, after: int) -> list[int]:
    tagged = [pid for pid in processes if table.tag_of(pid) == tag]
    if not repl:
        return tagged
    last = table.last_pid()

    def is_of_request(pid: int) -> bool:
        # What an older background job starts meanwhile is that job's.
        while pid not in (repl, 0) and pid in processes:
            if not (after < pid <= last if after <= last else not last < pid <= after):
                return False
            pid = processes[pid].parent
        return True

    return [pid for pid in tagged if pid != repl and is_of_request(pid)]


def _kill_those_seen(tag: int, repl: int, after: int) -> bool:
    seen, processes = False, dict(_processes())
    for pid in _select(processes, tag, repl, after):
        if processes[pid].is_running:
            seen |= _send(pid, signal.SIGKILL)
            process_list.reap_threads(pid)
    return seen


def _processes() -> Iterator[tuple[int, Status]]:
    for pid in table.members():
        if found := table.status(pid):
            yield pid, found
