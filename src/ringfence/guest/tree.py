"""Finds the processes of one job among all those in the sandbox, and ends them."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator

from ringfence.guest.process_list import Status, reap_threads
from ringfence.guest.signals import signal

if sys.platform == "darwin":
    from ringfence.platform import darwin_processes as process_list
elif os.uname().version == "#1 SMP Sun Jan 10 15:06:54 PST 2016":  # gVisor's, in every release
    from ringfence.backends.gvisor import process_list
else:
    from ringfence.guest import process_list  # type: ignore[no-redef]

_POLITE_ROUNDS = 3
_MOST_ROUNDS = 100

mark, adopt, tag_of = process_list.mark, process_list.adopt, process_list.tag_of
is_empty, last_pid, reap = process_list.is_empty, process_list.last_pid, process_list.reap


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
        for pid in process_list.members():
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
            pass  # On macOS, orphans are not ours.
        time.sleep(0.0002)


def cpu_by_tag() -> dict[int, float]:
    """CPU seconds of the processes that exist, and of the children that they waited for."""
    used: dict[int, float] = {}
    for pid, found in _processes():
        tag = tag_of(pid)
        used[tag] = used.get(tag, 0.0) + found.cpu_time
    return used


def largest() -> int:
    """The tag of the job with the most threads."""
    threads = {0: 0}
    for pid, found in _processes():
        tag = tag_of(pid)
        threads[tag] = threads.get(tag, 0) + found.threads * (tag > 0)
    return max(threads, key=threads.__getitem__)


def cpu_of_others(tag: int, resident: int, after: int) -> float:
    """CPU seconds of the processes that are neither `resident` nor part of its present turn."""
    processes = dict(_processes())
    own = {resident, *_select(processes, tag, resident, after)}
    return sum(found.cpu_time for pid, found in processes.items() if pid not in own)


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


def interrupt(tag: int, resident: int, after: int, number: int = signal.SIGINT) -> None:
    """Send SIGINT to `resident`, and `number` to what it has started since the pid `after`."""
    for pid in (resident, *_select(dict(_processes()), tag, resident, after)):
        _send(pid, signal.SIGINT if pid == resident else number)


def _select(processes: dict[int, Status], tag: int, resident: int, after: int) -> list[int]:
    tagged = [pid for pid in processes if tag_of(pid) == tag]
    if not resident:
        return tagged
    last = last_pid()

    def is_of_turn(pid: int) -> bool:
        # What an older background job starts meanwhile is that job's.
        while pid not in (resident, 0) and pid in processes:
            if not (after < pid <= last if after <= last else not last < pid <= after):
                return False
            pid = processes[pid].parent
        return True

    return [pid for pid in tagged if pid != resident and is_of_turn(pid)]


def _kill_those_seen(tag: int, resident: int, after: int) -> bool:
    seen, processes = False, dict(_processes())
    for pid in _select(processes, tag, resident, after):
        if processes[pid].runs:
            seen |= _send(pid, signal.SIGKILL)
            reap_threads(pid)
    return seen


def _processes() -> Iterator[tuple[int, Status]]:
    for pid in process_list.members():
        if found := process_list.status(pid):
            yield pid, found
