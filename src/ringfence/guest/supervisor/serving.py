"""Takes the calls that seccomp hands over, and sees that each is answered."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import select
import struct
from typing import TYPE_CHECKING, Any, Callable  # noqa: UP035

from ringfence.guest.observer import Notes, judge
from ringfence.guest.python import script
from ringfence.guest.supervisor import table
from ringfence.guest.supervisor.call import ANSWERED, Call, Later
from ringfence.guest.supervisor.changes import Changer
from ringfence.guest.supervisor.fast_path import SystemFiles
from ringfence.guest.supervisor.host_files import Immovable, NewCredentials, Ownership
from ringfence.guest.supervisor.kernel_files import Terminals
from ringfence.guest.supervisor.loopback import Lookups, Loopback, own_address
from ringfence.guest.supervisor.opens import WRITING, Opener
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.processes import Headcount
from ringfence.guest.supervisor.queries import Looker
from ringfence.guest.supervisor.resolution import Finder
from ringfence.guest.supervisor.sockets import LocalSockets, Sockets
from ringfence.guest.supervisor.tracing import Restarter
from ringfence.guest.supervisor.view import READ, WRITE, View
from ringfence.linux import landlock, notify, ptrace
from ringfence.linux.calls import check, libc
from ringfence.linux.memory import peek

if TYPE_CHECKING:
    from ringfence.guest.supervisor.git_index import Indexes
    from ringfence.guest.supervisor.private import PrivateLayer

_ADDRESSING = "ringfence.guest.supervisor.socket_addresses"
_INDEXES = "ringfence.guest.supervisor.git_index"
_PRIVATE = "ringfence.guest.supervisor.private"
_MAKING = WRITING | os.O_CREAT
_NO_DATA = os.O_DIRECTORY | os.O_PATH
# Hidden paths, and what protects one, need no `explain`.
_ALWAYS_TOLD = (b"h", b"H", b"f", b"F", b"p")
_DOT_NAME = re.compile(rb"(?:\A|/)\.[^/]")
_RETRY_TIMES = (200_000, 10_000_000)  # nanoseconds, at first and at most


class Supervisor:
    def __init__(
        self, plan: dict[str, Any], view: View, tally: int = -1, proxy: int | None = None
    ) -> None:
        """On `native`, namespaces hold the network and the processes, and `view` has a root."""
        self._plan = plan = {k.replace(" ", "_"): v for k, v in plan.items()}  # TEMPORARY
        self._inbox, self.outbox = notify.mailbox()
        self._poll: select.poll | None = None
        self.watched: dict[int, Callable[[int], None] | None] = {}  # None for a listener
        self._watch(self._inbox, self._enrol)
        numbers, self._guards = plan["numbers"], plan["guards"]
        self._has_mounts = b"" in view.path_rules
        self._opens_all = self._guards or plan["opens_all"]
        self._terminals = Terminals()
        self._private = _private_layer(plan, view)
        hidden = frozenset(plan["hidden"])
        self._hidden_names = {os.path.basename(path) for path in hidden}
        self._finder = finder = Finder(view, plan["texts"], plan["listings"], hidden, self._private)
        finder.has_wandered, finder.has_far_links = view.has_holes, plan["far_links"]
        finder.ownership = Ownership(*plan["ownership"])
        if plan["new_credentials"]:
            view.credentials = NewCredentials(*plan["new_credentials"])
        self.lookups = self.loopback = None
        if plan["network"] != "host":
            self.lookups = Lookups(own_address(), self._watch)
            self.loopback = Loopback(self.lookups, proxy, *plan["ports"])
        self._immovable = Immovable(plan["immovable"])
        indexes: Indexes | None = None
        if plan["indexes"]:
            indexes = script.import_late(_INDEXES).Indexes(finder, plan["indexes"])
            self._hidden_names |= {b"index"}
        changer = Changer(finder, self._terminals, numbers, self._immovable, indexes)
        local = LocalSockets(finder, changer, plan["sockets"], os.fsencode(plan["scripts"]))
        self._desks = table.Desks(
            finder,
            Opener(finder, self._terminals, guards=self._opens_all),
            Looker(finder, self._terminals, numbers),
            changer,
            Sockets(local, self.loopback, plan["landlock"] >= landlock.FIRST_WITH_CONNECT),
            Headcount(plan["processes"], tally, {numbers.get(name, -1) for name in table.FORKS}),
            Restarter(plan["names"], finder),
        )
        handlers = dict(table.HANDLERS)
        if self._has_mounts:
            handlers |= {} if self._opens_all else table.WATCHED_OPENS
            handlers |= {} if self._guards else table.FOR_OVERLAYS
            if _addresses(plan):
                handlers |= script.import_late(_ADDRESSING).Addressing(finder, local).handlers()
        if indexes:
            handlers["open"] = _after_indexes(indexes, handlers["open"], has_folder=False)
            handlers["openat"] = _after_indexes(indexes, handlers["openat"], has_folder=True)
        self._handlers = {number: handlers[name] for number, name in plan["names"].items()}
        self._seeders: dict[int, table.Desks] = {}
        self._explains = plan["explain"]
        self._observed: dict[int, tuple[str, int, int]] = plan["observed"]
        self._plain = {} if self._explains else plan["usually_plain"]
        self._system = SystemFiles(view, plan["grants"])
        rows = self._plain.items() if self._opens_all else ()
        self._opens = {number: places[0] for number, (kind, places) in rows if kind == table.OPENS}
        self._prefixes, self._split = view.plain, view.split
        self._system_prefixes = tuple(
            prefix
            for prefix in view.plain
            if not (view.rights(prefix[:-1]) & WRITE or prefix.startswith(plan["own"]))
        )
        self._plain_files = (
            () if view.split & READ else {p for p, r in view.path_rules.items() if r}
        )
        self._notes = Notes()
        self._waiting: list[Call] = []
        self._timer, self._pause = -1, 0

    def attach(self, poll: select.poll) -> None:
        self._poll = poll
        for fd in self.watched:
            poll.register(fd, select.POLLIN)

    def forget(self) -> None:
        """A run is about to start."""
        self._notes.forget()
        if self._private:
            self._private.begin()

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
                    changer=Changer(
                        finder, self._terminals, self._plan["numbers"], self._immovable
                    ),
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
                place = self._opens.get(notice[2])
                if place is not None and self._system.answer(fd, notice, place):
                    return b""
            except OSError:  # The caller was interrupted or killed.
                return b""
            call = Call(fd, notice)
            if not self._settle(call):
                self._put_off(call)
            return self._notes.new(call.note) if call.note else b""
        elif events & select.POLLHUP:
            for call in [call for call in self._waiting if call.listener == fd]:
                self._end_wait(call)
            self._seeders.pop(fd, None)
            self._watch(fd, None)
            os.close(fd)
        return b""

    def _is_plain(self, notice: tuple[int, ...]) -> bool:
        """Whether the kernel can be left to it. Most calls are such, so this has to be quick."""
        if not (row := self._plain.get(notice[2])):
            return False
        kind, places = row
        if kind == table.LISTS:
            return not (self._private and self._private.roots)
        if kind == table.RUNS:  # A script's interpreter may be in a copy.
            path = None if self._finder.view.copy else peek(notice[1], notice[3])
            return bool(path and b".." not in path and path.startswith(self._system_prefixes))
        if kind == table.WRITES and self._has_mounts:
            return False
        if kind and (self._split or self._opens_all):
            flags = notice[places[0] + 4]
            if kind == table.OPENS and self._opens_all and not flags & _NO_DATA:
                return False
            if (self._split or self._guards) and (kind == table.WRITES or flags & _MAKING):
                return False
        finder, private, held = self._finder, self._private, self._immovable.names
        for place in places:
            path = peek(notice[1], notice[place + 3])
            if path is None or b".." in path:
                return False
            if private and not private.names.isdisjoint(path.split(b"/")):
                return False
            if self._hidden_names and not self._hidden_names.isdisjoint(path.split(b"/")):
                return False
            if kind == table.WRITES and os.path.basename(path.rstrip(b"/")) in held:
                return False
            if finder.view.dotted and _DOT_NAME.search(path):  # The host may have made it since.
                return False
            if path[:1] != b"/":
                if finder.has_wandered or finder.has_far_links or self._split & READ:
                    return False
            elif finder.has_far_links:
                if not path.startswith(self._system_prefixes):
                    return False
            elif not (path.startswith(self._prefixes) or path in self._plain_files):
                return False
        return True

    def _settle(self, call: Call) -> bool:
        """Answer a call, unless it has to wait."""
        result = -errno.EINVAL
        try:
            if handler := self._handlers.get(call.number):
                desks = self._seeders.get(call.listener, self._desks)
                result = handler(desks, call, call.arguments)
            elif call.number in self._observed:
                result = notify.CONTINUE
            else:
                result, call.note = -errno.EPERM, b"c%d" % call.number
        except Later:
            return False
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except (ValueError, OverflowError, LookupError, RecursionError, struct.error):
            pass
        finally:
            self._conclude(call, result)
        if result != ANSWERED:
            with contextlib.suppress(OSError):
                notify.answer(call.listener, call.ticket, result)
        return True

    def _conclude(self, call: Call, result: int) -> None:
        failed = notify.CONTINUE < result < 0
        with contextlib.suppress(OSError, OverflowError, ValueError):
            if self._private:
                self._private.conclude(not failed)
            if call.note[:1] not in _ALWAYS_TOLD:
                note, call.note = call.note, b""
                if self._explains and (failed or result == notify.CONTINUE):
                    call.note = self._explained(call, note)
        call.release()

    def _explained(self, call: Call, note: bytes) -> bytes:
        if call.number in self._observed:
            return judge(call.thread, call.arguments, *self._observed[call.number])
        if note[1:2] == b"/":
            call.missed = note[:1], -1, note[1:]
        return call.missed[0] + self._finder.as_on_host(*call.missed[1:]) if call.missed else note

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
                    result = call.progress or -ptrace.RESTART_IF_ASKED
                    notify.answer(call.listener, call.ticket, result)
            self._end_wait(call)
        self._set_timer(min(2 * self._pause, _RETRY_TIMES[1]) if self._waiting else 0)

    def _end_wait(self, call: Call) -> None:
        self._waiting.remove(call)
        self._desks.opener.abandon(call)


SEEDER = b"s"


def seeding_view(plan: dict[str, Any]) -> View:
    """For our own job that puts `files` into a workspace that is read-only to programs."""
    usual = View.revive(plan["view"])
    path_rules = {**usual.path_rules, **plan["seed"]}
    return View(
        path_rules,
        usual.aliases,
        usual.links,
        copy=usual.copy,
        closed=usual.closed,
        dotted=usual.dotted,
    )


def load(plan: dict[str, Any]) -> None:
    """Import what `plan` needs, while the guest can still read ringfence's own files."""
    if plan["private"]:
        script.import_late(_PRIVATE)
    if plan["indexes"]:
        script.import_late(_INDEXES)
    if _addresses(plan):
        script.import_late(_ADDRESSING)


def _after_indexes(indexes: Indexes, usual: table.Handler, *, has_folder: bool) -> table.Handler:
    def handle(desks: table.Desks, call: Call, arguments: tuple[int, ...]) -> int:
        result = indexes.open(call, *(arguments if has_folder else (CWD, *arguments))[:3])
        return usual(desks, call, arguments) if result is None else result

    return handle


def _addresses(plan: dict[str, Any]) -> bool:
    """Whether it is to look at the addresses that a `native` sandbox's sockets are given."""
    return "sendmsg" in plan["names"].values()


def _private_layer(plan: dict[str, Any], view: View) -> PrivateLayer | None:
    if not plan["private"]:
        return None
    layer: PrivateLayer = script.import_late(_PRIVATE).PrivateLayer(plan["private"], view)
    return layer
