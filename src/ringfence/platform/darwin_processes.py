"""The sandbox's processes on macOS, for `guest.tree` in the guest and for the meter on the host.

There orphans go to launchd, and no process's limits can be read. A process is the sandbox's if it
has the mark of the sandbox's Seatbelt profile, which it can't lose. With no profile, and to tell
one job from another, there are only parents and sessions to go by.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.platform import darwin

UNKNOWN = -1


class Status(NamedTuple):
    parent: int
    is_running: bool
    threads: int
    cpu_time: float  # with that of the children that it has waited for


class Family:
    """The processes that come from `guest`, each with the tag of its job."""

    def __init__(self, guest: int, mark: str = "") -> None:
        self.mark = mark
        self.members: dict[int, darwin.Process] = {}
        self.tags: dict[int, int] = {}
        self._guest = guest
        self._guest_serial = first.serial if (first := darwin.process(guest)) else 0
        self._known: dict[int, int | None] = {}  # serial to tag; None if it isn't the sandbox's
        self._sessions: dict[int, int] = {}  # to tag

    def adopt(self, pid: int, tag: int) -> None:
        """`pid` is a job's first process, and is going to lead a session."""
        self._sessions[pid] = self.tags[pid] = tag
        if found := darwin.process(pid):
            self._known[found.serial] = tag

    def scan(self) -> dict[int, darwin.Process]:
        members: dict[int, darwin.Process] = {}
        tags: dict[int, int] = {}
        known: dict[int, int | None] = {}
        sessions: dict[int, int] = {}
        for each in darwin.processes():  # Parents come before their children.
            if each.serial == self._guest_serial:
                tags[each.pid] = UNKNOWN
            elif each.serial > self._guest_serial:
                seen = each.serial in self._known
                tag = self._known[each.serial] if seen else self._place(each, tags)
                known[each.serial] = tag
                if tag is not None:
                    members[each.pid], tags[each.pid] = each, tag
                    # A job is in the guest's session until it starts its own.
                    session = each.pid if each.parent == self._guest else _session(each.pid)
                    self._sessions[session] = sessions.setdefault(session, tag)
        self.members, self.tags, self._known, self._sessions = members, tags, known, sessions
        return members

    def _place(self, process: darwin.Process, tags: dict[int, int]) -> int | None:
        if process.parent in tags:
            return tags[process.parent]
        session = _session(process.pid)
        # A session that a new process leads is a new one, whatever its number.
        tag = None if session == process.pid else self._sessions.get(session)
        if not self.mark:
            return tag
        return (tag or UNKNOWN) if darwin.has_mark(process.pid, self.mark) else None


def _session(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return pid


_family: Family | None = None


def family() -> Family:
    """The guest's own."""
    global _family
    _family = _family or Family(os.getpid())
    return _family


def members() -> Iterator[int]:
    return iter(family().scan())


def status(pid: int) -> Status | None:
    if not (found := family().members.get(pid)):
        return None
    used = darwin.usage(pid)
    cpu_time = used.cpu_time + used.children_cpu_time
    return Status(found.parent, not found.ended, darwin.threads(pid), cpu_time)


def mark(tag: int) -> None:
    """A job can't mark itself here; the guest adopts it."""


def adopt(pid: int, tag: int) -> None:
    family().adopt(pid, tag)


def tag_of(pid: int) -> int:
    return family().tags.get(pid, UNKNOWN)


def is_empty() -> bool:
    """An orphan that has ended is launchd's to reap."""
    return all(each.ended and each.parent != os.getpid() for each in family().scan().values())


def last_pid() -> int:
    """That of the newest member. Pids are handed out in order, so later ones come after it."""
    return next(reversed(family().scan()), os.getpid())


def reap(flags: int) -> tuple[int, int, int, float, int] | None:
    pid, status, used = os.wait4(-1, flags)
    cpu_time = used.ru_utime + used.ru_stime
    return (pid, tag_of(pid), status, cpu_time, used.ru_maxrss) if pid else None
