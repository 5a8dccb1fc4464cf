"""Finds the processes of one job among all those in the sandbox.

Each job carries its number in RLIMIT_LOCKS, a limit that the kernel no longer uses. Children
inherit it through setsid, double forks and exec, and seccomp refuses to change it.
"""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator

from ringfence.guest.signals import signal

_RLIMIT_LOCKS = 10
_TICKS = os.sysconf("SC_CLK_TCK")
_POLITE_ROUNDS = 3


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
    """Signal every process in the sandbox, in one step that no fork can slip past."""
    # Anywhere but in a pid namespace of our own, this would reach all of the user's processes.
    if os.getpid() != 1:
        raise RuntimeError("the guest is not pid 1")
    try:  # noqa: SIM105
        os.kill(-1, number)
    except ProcessLookupError:
        pass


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
        if not _kill_those_seen(tag, resident, after) and last_pid() == before:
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
        try:  # noqa: SIM105
            os.kill(pid, signal.SIGINT)
        except ProcessLookupError:
            pass


def _select(processes: dict[int, list[bytes]], tag: int, resident: int, after: int) -> list[int]:
    tagged = [pid for pid in processes if tag_of(pid) == tag]
    if not resident:
        return tagged
    last = last_pid()

    def is_of_turn(pid: int) -> bool:
        # What an older background job starts meanwhile is that job's.
        while pid not in (resident, 1, 0) and pid in processes:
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
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue
            seen = True
    return seen


def last_pid() -> int:
    fd = os.open("/proc/loadavg", os.O_RDONLY)
    try:
        return int(os.read(fd, 256).split()[-1])
    finally:
        os.close(fd)


def _processes() -> Iterator[tuple[int, list[bytes]]]:
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    fields = file.read().rpartition(b")")[2].split()
            except OSError:
                continue
            if fields:
                yield int(name), fields
