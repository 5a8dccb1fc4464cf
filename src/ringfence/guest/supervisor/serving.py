"""The supervisor's part of the guest's event loop: receives calls, and sees each one answered.

Every job sends the guest the listener of its seccomp filter. A call from a listener is tried on
the fast path, and otherwise given to its handler. The guest has one thread, so a call that would
block is retried on a timer.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
from typing import TYPE_CHECKING, Callable  # noqa: UP035

from ringfence.guest.observer import Notes, judge
from ringfence.guest.python import script
from ringfence.guest.supervisor import dispatch
from ringfence.guest.supervisor.call import ANSWERED, Call, RetryLater
from ringfence.guest.supervisor.changes import Changes
from ringfence.guest.supervisor.fast_path import FastPath, Level
from ringfence.guest.supervisor.host_files import Immovable, NewCredentials, Ownership
from ringfence.guest.supervisor.kernel_files import Terminals
from ringfence.guest.supervisor.loopback import DnsRelay, Loopback, own_address
from ringfence.guest.supervisor.opens import Opens
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.processes import ProcessLimit
from ringfence.guest.supervisor.queries import Queries
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.sockets import Sockets, UnixSockets
from ringfence.guest.supervisor.tracing import Restarter
from ringfence.guest.supervisor.view import View
from ringfence.linux import landlock, notify, ptrace
from ringfence.linux.calls import check, libc

if TYPE_CHECKING:
    from ringfence.guest.supervisor.git_index import GitIndexes
    from ringfence.guest.supervisor.private import PrivateLayer
    from ringfence.guest.supervisor.spec import SupervisorPlan

_SOCKET_ADDRESSES = "ringfence.guest.supervisor.socket_addresses"
_INDEXES = "ringfence.guest.supervisor.git_index"
_PRIVATE = "ringfence.guest.supervisor.private"
# Notes on hidden and protected paths are sent even without `explain`.
_ALWAYS_TOLD = (b"h", b"H", b"f", b"F", b"p")
_RETRY_TIMES = (200_000, 10_000_000)  # nanoseconds, at first and at most

SEEDER = b"s"


class Supervisor:
    def __init__(
        self, plan: SupervisorPlan, view: View, refusals_fd: int = -1, proxy: int | None = None
    ) -> None:
        """`refusals_fd` is a file for the count of refused forks. `proxy` takes connections.

        On `native` neither is given, since namespaces confine the network and the processes.
        """
        self._plan = plan
        self._inbox, self.outbox = notify.mailbox()
        self._poll: select.poll | None = None
        self.watched: dict[int, Callable[[int], None] | None] = {}  # None for a listener
        self._watch(self._inbox, self._add_listeners)
        numbers, level = plan["numbers"], Level.of(plan)
        self._terminals = Terminals()
        self._private = _private_layer(plan, view)
        hidden = frozenset(plan["hidden"])
        self._resolver = resolver = PathResolver(
            view, plan["texts"], plan["listings"], hidden, self._private
        )
        resolver.may_start_outside, resolver.has_far_links = view.has_holes, plan["far_links"]
        resolver.ownership = Ownership(*plan["ownership"])
        if plan["new_credentials"]:
            view.credentials = NewCredentials(*plan["new_credentials"])
        self.lookups = self.loopback = None
        if plan["network"] != "host":
            self.lookups = DnsRelay(own_address(), self._watch)
            self.loopback = Loopback(self.lookups, proxy, *plan["ports"])
        self._immovable = Immovable(plan["immovable"])
        indexes: GitIndexes | None = None
        if plan["indexes"]:
            indexes = script.import_late(_INDEXES).GitIndexes(resolver, plan["indexes"])
        changes = Changes(resolver, self._terminals, numbers, self._immovable, indexes)
        local = UnixSockets(resolver, changes, plan["sockets"], os.fsencode(plan["scripts"]))
        self._services = dispatch.Services(
            resolver,
            Opens(resolver, self._terminals, opens_all=level >= Level.OPENS),
            Queries(resolver, self._terminals, numbers),
            changes,
            Sockets(local, self.loopback, plan["landlock"] >= landlock.FIRST_WITH_CONNECT),
            ProcessLimit(
                plan["processes"], refusals_fd, {numbers.get(name, -1) for name in dispatch.FORKS}
            ),
            Restarter(plan["names"], resolver),
        )
        self._handlers = _handlers(plan, level, resolver, local, indexes)
        self._seeders: dict[int, dispatch.Services] = {}
        self._explains = plan["explain"]
        self._observed = plan["observed"]
        self._fast_path = FastPath(plan, level, resolver, self._immovable)
        self._notes = Notes()
        self._waiting: list[Call] = []
        self._timer, self._pause = -1, 0

    def attach(self, poll: select.poll) -> None:
        self._poll = poll
        for fd in self.watched:
            poll.register(fd, select.POLLIN)

    def forget(self) -> None:
        """Drop the last run's notes, since a new run is about to start."""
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

    def _add_listeners(self, inbox: int) -> None:
        assert self._poll
        label, listeners = notify.collect(inbox)
        for listener in listeners:
            self.watched[listener] = None
            self._poll.register(listener, select.POLLIN)
            self._services.process_limit.add_job()
            if label == SEEDER:
                resolver = PathResolver(seeding_view(self._plan), {}, self._plan["listings"])
                self._seeders[listener] = self._services._replace(
                    opens=Opens(resolver, self._terminals),
                    changes=Changes(
                        resolver, self._terminals, self._plan["numbers"], self._immovable
                    ),
                )

    def serve(self, fd: int, events: int) -> bytes:
        if handler := self.watched[fd]:
            handler(fd)
        elif events & select.POLLIN:
            try:
                notice = notify.receive(fd)
                if self._fast_path.answer(fd, notice):
                    return b""
            except OSError:  # The caller was interrupted or killed.
                return b""
            call = Call(fd, notice)
            if not self._handle(call):
                self._defer(call)
            return self._notes.new(call.note) if call.note else b""
        elif events & select.POLLHUP:
            for call in [call for call in self._waiting if call.listener == fd]:
                self._end_wait(call)
            self._seeders.pop(fd, None)
            self._watch(fd, None)
            os.close(fd)
        return b""

    def _handle(self, call: Call) -> bool:
        """Answer a call, unless it has to wait."""
        result = -errno.EINVAL
        try:
            if handler := self._handlers.get(call.number):
                services = self._seeders.get(call.listener, self._services)
                result = handler(services, call, call.arguments)
            elif call.number in self._observed:
                result = notify.CONTINUE
            else:
                result, call.note = -errno.EPERM, b"c%d" % call.number
        except RetryLater:
            return False
        except OSError as error:
            result = -(error.errno or errno.EIO)
        except (ValueError, OverflowError, LookupError, RecursionError, struct.error):
            pass
        finally:
            self._finish(call, result)
        if result != ANSWERED:
            with contextlib.suppress(OSError):
                notify.answer(call.listener, call.ticket, result)
        return True

    def _finish(self, call: Call, result: int) -> None:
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
        return call.missed[0] + self._resolver.as_on_host(*call.missed[1:]) if call.missed else note

    def _defer(self, call: Call) -> None:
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
                if not self._handle(call):
                    if not call.is_interrupted():
                        continue
                    result = call.progress or -ptrace.RESTART_IF_ASKED
                    notify.answer(call.listener, call.ticket, result)
            self._end_wait(call)
        self._set_timer(min(2 * self._pause, _RETRY_TIMES[1]) if self._waiting else 0)

    def _end_wait(self, call: Call) -> None:
        self._waiting.remove(call)
        self._services.opens.abandon(call)


def seeding_view(plan: SupervisorPlan) -> View:
    """The view for the job that puts `files` into a workspace that programs can only read."""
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


def load(plan: SupervisorPlan) -> None:
    """Import what `plan` needs, while the guest can still read ringfence's own files."""
    if plan["private"]:
        script.import_late(_PRIVATE)
    if plan["indexes"]:
        script.import_late(_INDEXES)
    if _addresses(plan):
        script.import_late(_SOCKET_ADDRESSES)


def _handlers(
    plan: SupervisorPlan,
    level: Level,
    resolver: PathResolver,
    local: UnixSockets,
    indexes: GitIndexes | None,
) -> dict[int, dispatch.Handler]:
    """The handler of each supervised call, by number."""
    handlers = dict(dispatch.HANDLERS)
    if resolver.view.has_mounts:
        handlers |= {} if level >= Level.OPENS else dispatch.WATCHED_OPENS
        handlers |= {} if level is Level.GUARD else dispatch.FOR_OVERLAYS
        if _addresses(plan):
            handlers |= (
                script.import_late(_SOCKET_ADDRESSES).SocketAddresses(resolver, local).handlers()
            )
    if indexes:
        handlers["open"] = _after_indexes(indexes, handlers["open"], has_folder=False)
        handlers["openat"] = _after_indexes(indexes, handlers["openat"], has_folder=True)
    return {number: handlers[name] for number, name in plan["names"].items()}


def _after_indexes(
    indexes: GitIndexes, usual: dispatch.Handler, *, has_folder: bool
) -> dispatch.Handler:
    def handle(services: dispatch.Services, call: Call, arguments: tuple[int, ...]) -> int:
        result = indexes.open(call, *(arguments if has_folder else (CWD, *arguments))[:3])
        return usual(services, call, arguments) if result is None else result

    return handle


def _addresses(plan: SupervisorPlan) -> bool:
    """Whether the supervisor checks the socket addresses of a `native` sandbox."""
    return "sendmsg" in plan["names"].values()


def _private_layer(plan: SupervisorPlan, view: View) -> PrivateLayer | None:
    if not plan["private"]:
        return None
    layer: PrivateLayer = script.import_late(_PRIVATE).PrivateLayer(plan["private"], view)
    return layer
