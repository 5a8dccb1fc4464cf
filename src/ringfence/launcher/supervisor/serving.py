"""Takes the calls that seccomp hands over, and sees that each is answered."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
from typing import Any, Callable  # noqa: UP035

from ringfence.launcher.observer import Notes
from ringfence.launcher.supervisor import table
from ringfence.launcher.supervisor.call import ANSWERED, Call, Later
from ringfence.launcher.supervisor.changing import Changer
from ringfence.launcher.supervisor.finder import Finder
from ringfence.launcher.supervisor.local import LocalSockets
from ringfence.launcher.supervisor.looking import Looker
from ringfence.launcher.supervisor.lookups import Lookups
from ringfence.launcher.supervisor.loopback import Loopback, own_address
from ringfence.launcher.supervisor.opening import WRITING, Opener
from ringfence.launcher.supervisor.processes import Headcount
from ringfence.launcher.supervisor.sockets import Sockets
from ringfence.launcher.supervisor.terminals import Terminals
from ringfence.launcher.supervisor.view import READ, View
from ringfence.linux import landlock, notify
from ringfence.linux.calls import check, libc
from ringfence.linux.memory import peek

_MAKING = WRITING | os.O_CREAT
_RETRY_TIMES = (200_000, 10_000_000)  # nanoseconds, at first and at most
_RESTART_IF_ASKED = -512  # ERESTARTSYS


class Supervisor:
    def __init__(self, plan: dict[str, Any], view: View, tally: int, proxy: int | None) -> None:
        self._plan = plan
        self._inbox, self.outbox = notify.mailbox()
        self._poll: select.poll | None = None
        self.watched: dict[int, Callable[[int], None] | None] = {}  # None for a listener
        self._watch(self._inbox, self._enrol)
        numbers = plan["numbers"]
        self._names: dict[int, str] = plan["names"]
        self._terminals = Terminals()
        self._finder = finder = Finder(view, plan["texts"], plan["listings"])
        self.lookups = self.loopback = None
        if plan["network"] != "host":
            self.lookups = Lookups(own_address(), self._watch)
            self.loopback = Loopback(self.lookups, proxy, *plan["ports"])
        changer = Changer(finder, self._terminals, numbers)
        local = LocalSockets(finder, changer, plan["sockets"], os.fsencode(plan["scripts"]))
        self._desks = table.Desks(
            Opener(finder, self._terminals),
            Looker(finder, self._terminals, numbers),
            changer,
            Sockets(local, self.loopback, plan["landlock"] >= landlock.FIRST_WITH_CONNECT),
            Headcount(plan["processes"], tally, {numbers.get(name, -1) for name in table.FORKS}),
        )
        self._seeders: dict[int, table.Desks] = {}
        self._plain = {} if plan["explain"] else plan["usually plain"]
        self._prefixes, self._split = view.plain, view.split
        self._plain_files = () if view.split & READ else view.zones
        self._notes = Notes() if plan["explain"] else None
        self._waiting: list[Call] = []
        self._timer, self._pause = -1, 0

    def attach(self, poll: select.poll) -> None:
        self._poll = poll
        for fd in self.watched:
            poll.register(fd, select.POLLIN)

    def forget(self) -> None:
        if self._notes:
            self._notes.forget()

    def _watch(self, fd: int, handler: Callable[[int], None] | None) -> None:
        if handler:
            self.watched[fd] = handler
        else:
            del self.watched[fd]
        if self._poll and handler:
            self._poll.register(fd, select.POLLIN)
        elif self._poll:
            self._poll.unregister(fd)

    def _enrol(self, inbox: int) -> None:
        assert self._poll
        label, listeners = notify.collect(inbox)
        for listener in listeners:
            self.watched[listener] = None
            self._poll.register(listener, select.POLLIN)
            self._desks.headcount.add_job()
            if label == SEEDER:
                finder = Finder(seeding_view(self._plan), {}, self._plan["listings"])
                self._seeders[listener] = self._desks._replace(
                    opener=Opener(finder, self._terminals),
                    changer=Changer(finder, self._terminals, self._plan["numbers"]),
                )

    def serve(self, fd: int, events: int) -> bytes:
        if handler := self.watched[fd]:
            handler(fd)
        elif events & select.POLLIN:
            try:
                notice = notify.receive(fd)
                if self._is_plain(notice):
                    notify.answer(fd, notice[0], notify.CONTINUE)
                    return b""
            except OSError:  # The caller was interrupted or killed.
                return b""
            call = Call(fd, notice)
            if not self._settle(call):
                self._put_off(call)
            return self._notes.new(call.note) if self._notes else b""
        elif events & select.POLLHUP:
            for call in [call for call in self._waiting if call.listener == fd]:
                self._end_wait(call)
            self._seeders.pop(fd, None)
            self._watch(fd, None)
            os.close(fd)
        return b""

    def _is_plain(self, notice: tuple[int, ...]) -> bool:
        """Whether Landlock can be left to it. Most calls are such, so this has to be quick."""
        if not (row := self._plain.get(notice[2])):
            return False
        kind, places = row
        if self._split and kind and (kind == table.WRITES or notice[places[0] + 4] & _MAKING):
            return False
        for place in places:
            path = peek(notice[1], notice[place + 3])
            if path is None or b".." in path:
                return False
            if path[:1] != b"/":
                if self._finder.has_wandered or self._split & READ:
                    return False
            elif not (path.startswith(self._prefixes) or path in self._plain_files):
                return False
        return True

    def _settle(self, call: Call) -> bool:
        """Answer a call, unless it has to wait."""
        handler = table.HANDLERS.get(self._names.get(call.number, ""))
        try:
            if handler:
                result = handler(
                    self._seeders.get(call.listener, self._desks), call, call.arguments
                )
            else:
                result, call.note = -errno.EPERM, b"c%d" % call.number
        except Later:
            return False
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except (ValueError, OverflowError, LookupError, struct.error):
            result = -errno.EINVAL
        finally:
            if self._notes:
                self._reword(call)
            call.release()
        if result != ANSWERED:
            with contextlib.suppress(OSError):
                notify.answer(call.listener, call.ticket, result)
        return True

    def _reword(self, call: Call) -> None:
        if call.note[1:2] == b"/":
            call.missed = call.note[:1], -1, call.note[1:]
        if call.missed:
            call.note = call.missed[0] + self._finder.as_on_host(*call.missed[1:])

    def _put_off(self, call: Call) -> None:
        if self._timer < 0:
            self._timer = check(libc.timerfd_create(1, os.O_CLOEXEC | os.O_NONBLOCK), "timer")
            self._watch(self._timer, self._retry)
        self._waiting.append(call)
        self._set_timer(_RETRY_TIMES[0])

    def _set_timer(self, pause: int) -> None:
        self._pause = pause
        libc.timerfd_settime(self._timer, 0, struct.pack("24xq", pause), None)

    def _retry(self, timer: int) -> None:
        for call in list(self._waiting):
            with contextlib.suppress(OSError):
                call.confirm()
                if not self._settle(call):
                    if not call.is_interrupted():
                        continue
                    notify.answer(call.listener, call.ticket, _RESTART_IF_ASKED)
            self._end_wait(call)
        self._set_timer(min(2 * self._pause, _RETRY_TIMES[1]) if self._waiting else 0)

    def _end_wait(self, call: Call) -> None:
        self._waiting.remove(call)
        self._desks.opener.abandon(call)


SEEDER = b"s"


def seeding_view(plan: dict[str, Any]) -> View:
    """For our own job that puts `files` into a workspace that is read-only to programs."""
    usual = View.revive(plan["view"])
    return View({**usual.zones, **plan["seed"]}, usual.aliases, usual.links)
