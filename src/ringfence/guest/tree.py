"""Finds the processes of one job among all those in the sandbox.

Each job carries its number in RLIMIT_LOCKS, a limit that the kernel no longer uses. Children
inherit it through setsid, double forks and exec, and seccomp refuses to change it.
"""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Iterator

from ringfence.guest import census
from ringfence.guest.signals import signal

_RLIMIT_LOCKS = 10
_TICKS = os.sysconf("SC_CLK_TCK")
_POLITE_ROUNDS = 3
_MOST_ROUNDS = 100


def mark(tag: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (tag, tag))


def tag_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[1]
    except OSError:
        return -1


def is_empty() -> bool:
    """Whether the guest is the only process. Orphans come to it, so its children tell."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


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
        for pid in census.members():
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
    while os.getpid() != 1 and not is_empty():
        signal_all(signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.0002)


def cpu_by_tag() -> dict[int, float]:
    """CPU seconds of the processes that exist, and of the children that they waited for."""
    used: dict[int, float] = {}
    for pid, fields in _processes():
        tag = tag_of(pid)
        used[tag] = used.get(tag, 0.0) + sum(map(int, fields[11:15])) / _TICKS
    return used


def largest() -> int:
    """The tag of the job with the most threads."""
    threads = {0: 0}
    for pid, fields in _processes():
        tag = tag_of(pid)
        threads[tag] = threads.get(tag, 0) + int(fields[17]) * (tag > 0)
    return max(threads, key=threads.__getitem__)


def cpu_of_others(tag: int, resident: int, after: int) -> float:
    """CPU seconds of the processes that are neither `resident` nor part of its present turn."""
    processes = dict(_processes())
    own = {resident, *_select(processes, tag, resident, after)}
    others = (fields for pid, fields in processes.items() if pid not in own)
    return sum(int(ticks) for fields in others for ticks in fields[11:15]) / _TICKS


def kill(tag: int, resident: int = 0, after: int = 0) -> None:
    """End every process of one job, and return when none of them runs.

    With `resident`, only those that it has started since the pid `after`.
    """
    rounds = 0
    while True:
        before = last_pid()
        # Where pids are shared with the host, they move for other reasons; look twice instead.
        if not _kill_those_seen(tag, resident, after) and (
            last_pid() == before
            or (os.getpid() != 1 and not _kill_those_seen(tag, resident, after))
        ):
            break
        rounds += 1
        if rounds == _POLITE_ROUNDS:
            # Something forks faster than we look, so hold everything still for a moment.
            signal_all(signal.SIGSTOP)
        os.sched_yield()
    if rounds >= _POLITE_ROUNDS:
        signal_all(signal.SIGCONT)


def interrupt(tag: int, resident: int, after: int) -> None:
    """Send SIGINT to `resident` and to what it has started since the pid `after`."""
    for pid in (resident, *_select(dict(_processes()), tag, resident, after)):
        _send(pid, signal.SIGINT)


def _select(processes: dict[int, list[bytes]], tag: int, resident: int, after: int) -> list[int]:
    tagged = [pid for pid in processes if tag_of(pid) == tag]
    if not resident:
        return tagged
    last = last_pid()

    def is_of_turn(pid: int) -> bool:
        # What an older background job starts meanwhile is that job's.
        while pid not in (resident, 0) and pid in processes:
            if not (after < pid <= last if after <= last else not last < pid <= after):
                return False
            pid = int(processes[pid][1])
        return True

    return [pid for pid in tagged if pid != resident and is_of_turn(pid)]


def _kill_those_seen(tag: int, resident: int, after: int) -> bool:
    seen, processes = False, dict(_processes())
    for pid in _select(processes, tag, resident, after):
        # A process whose first thread has ended looks like a zombie while the others run.
        if processes[pid][0] != b"Z" or int(processes[pid][17]) > 1:
            seen |= _send(pid, signal.SIGKILL)
    return seen


def last_pid() -> int:
    fd = os.open("/proc/loadavg", os.O_RDONLY)
    try:
        return int(os.read(fd, 256).split()[-1])
    finally:
        os.close(fd)


def _processes() -> Iterator[tuple[int, list[bytes]]]:
    for pid in census.members():
        if fields := census.status(pid):
            yield pid, fields
