"""The pool of spare boxes, started ahead of need in the caller's process.

Each box is handed out once and never comes back. The pool also caps the number of live
sandboxes.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import math
import os
import time
from collections import deque
from functools import partial

from ringfence import loop, state, waiting
from ringfence.backends import selection
from ringfence.backends.blueprint import Blueprint
from ringfence.errors import Busy, PolicyError, RingfenceError, SandboxError, Unavailable
from ringfence.plan.network_config import Needs
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.sandbox import connection as connections
from ringfence.sandbox.connection import Connection

MAX_BUCKETS = 8
IDLE_TIME = 60.0
# A refill would take the CPU from the run that caused it, so a short run gets to finish first.
_REFILL_DELAY = 0.02
_BACK_TO_BACK = 0.003
_AFTER_RUN = 0.0005
# The usual soft limit of 1,024 descriptors is left alone while there are only a few sandboxes.
_FEW, _DESCRIPTORS_EACH = 64, 16


class _Bucket:
    """The spare boxes of one blueprint. It keeps one more each time that a caller has to wait."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.spares: deque[Connection] = deque()
        # A blueprint with the user's own paths is mostly used only once.
        self.depth = -1 if blueprint.has_host_paths else 0
        self.most = _setting("RINGFENCE_POOL_SIZE", min(16, max(4, 2 * (os.cpu_count() or 1))))
        if blueprint.is_billed:
            self.most = _setting("RINGFENCE_BILLED_POOL_SIZE", 0)
        self.most *= not blueprint.copies_files
        self.used = time.monotonic()
        self.open = True
        self._refill: loop.Timer | None = None
        self._refill_due = math.inf
        self.last_kind = ""
        self.released_at = 0.0
        self._has_time = True
        self._expiry = loop.later(IDLE_TIME, self._expire)
        blueprint.retain()

    def take(self) -> Connection | None:
        self.used = time.monotonic()
        # Warming a spare up shortens its run but adds work, which back-to-back runs can't hide.
        self._has_time = self.used - self.released_at > _BACK_TO_BACK
        loop.poll_briefly()
        while self.spares and self.spares[0].problem:
            self.spares.popleft().close()
        spare = self.spares.popleft() if self.spares else None
        if spare is None or not spare.ready:
            self.depth = min(self.depth + 1, self.most)
        self.refill(0 if spare and not spare.ready else _REFILL_DELAY)
        return spare

    def refill(self, delay: float) -> None:
        due = time.monotonic() + delay
        if due < self._refill_due and len(self.spares) < self.depth:
            if self._refill:
                self._refill.cancel()
            self._refill, self._refill_due = (
                loop.later(delay, self._begin_refill, lax=delay > 0),
                due,
            )

    def _begin_refill(self) -> None:
        self._refill_due = 0.0
        _refilling.add(self)
        (loop.in_background if self.blueprint.starts_slowly else loop.call_soon)(self._add)

    def _add(self) -> None:
        spare = None
        if self.open:
            with contextlib.suppress(RingfenceError, OSError):  # The next caller gets the error.
                spare = Connection(self.blueprint, self.last_kind if self._has_time else "")
        with loop.lock:
            self._refill, self._refill_due = None, math.inf
            if spare and self.open:
                self.spares.append(spare)
                self.refill(0)
            elif spare:
                spare.close()
            _refilling.discard(self)
            _refilled.notify_all()

    def _expire(self) -> None:
        left = self.used + IDLE_TIME - time.monotonic()
        if left > 0:
            self._expiry = loop.later(left, self._expire)
        else:
            self.close()

    def close(self) -> None:
        self.open = False
        self._expiry.cancel()
        del _buckets[self.blueprint]
        while self.spares:
            self.spares.pop().close()
        self.blueprint.retire()


_buckets: dict[Blueprint, _Bucket] = {}
_in_use: set[object] = set()
_refilling: set[_Bucket] = set()
_refilled = waiting.Condition()


async def acquire(policy: Policy, needs: Needs, beside: Connection | None) -> Connection:
    """A ready, unused box, sharing the files of `beside` if given. `release` it afterwards."""
    reservation = object()
    with loop.lock:
        if 0 < (most := cap()) <= len(_in_use):
            raise Busy(f"{most} sandboxes are live, the cap in RINGFENCE_MAX_SANDBOXES; try again")
        _in_use.add(reservation)
        if len(_in_use) > _FEW:
            portable.allow_descriptors(_DESCRIPTORS_EACH * len(_in_use))
    try:
        # A spare, or the fork server, may have died a moment ago; that is worth one more try.
        try:
            connection = await _obtain(policy, needs, beside)
        except SandboxError:
            connection = await _obtain(policy, needs, beside)
        _in_use.add(connection)
        return connection
    finally:
        _in_use.discard(reservation)


async def _obtain(policy: Policy, needs: Needs, beside: Connection | None) -> Connection:
    if beside:  # Only the same back end can share its files.
        policy = policy.replace(backend=beside.blueprint.backend)
    while True:
        try:
            blueprint = selection.prepared(policy, needs) or await waiting.offload(
                lambda: selection.prepare(policy, needs)
            )
        except OSError as error:
            raise SandboxError(f"could not prepare a sandbox: {error}") from None
        try:
            connection = await _start(blueprint, beside)
        except (Unavailable, SandboxError):
            if not await waiting.offload(partial(selection.rules_out, blueprint.backend, policy)):
                raise
            with loop.lock:
                if bucket := _buckets.get(blueprint):
                    bucket.close()
        else:
            selection.confirm(blueprint.backend, policy)
            return connection


async def _start(blueprint: Blueprint, beside: Connection | None) -> Connection:
    with loop.lock:
        bucket = _buckets.pop(blueprint) if blueprint in _buckets else _Bucket(blueprint)
        _buckets[blueprint] = bucket
        if len(_buckets) > MAX_BUCKETS:
            next(iter(_buckets.values())).close()
        spare = None if beside else bucket.take()
        if beside and beside.problem:
            raise SandboxError(beside.problem)
        # Under the lock, the other box can't be released while it lends its files.
        spare = Connection(blueprint, beside=beside) if beside else spare
    may_block = blueprint.copies_files or blueprint.starts_slowly
    connection = spare or (
        await _start_on_thread(blueprint) if may_block else Connection(blueprint)
    )
    try:
        await connection.condition.until(lambda: connection.ready or connection.problem)
        if spare:
            with loop.lock:
                connection.catch_up()
                # What ended one spare may have ended them all.
                while connection.problem and bucket.spares:
                    bucket.spares.pop().close()
        if connection.refused:
            fix = "see `ringfence doctor`, or name another back end"
            if connection.problem.endswith(os.strerror(errno.ENOSPC)):
                fix = f"make room in {state.state_root()}, or {fix}"
            raise Unavailable(
                f"backend: {blueprint.backend} could not build the sandbox: "
                f"{connection.problem}; {fix}"
            )
        if connection.problem:
            raise SandboxError(connection.problem)
    except BaseException:
        with loop.lock:
            connection.close()
        raise
    return connection


async def _start_on_thread(blueprint: Blueprint) -> Connection:
    made: list[Connection] = []
    try:
        await waiting.offload(lambda: made.append(Connection(blueprint)), finish=True)
    except BaseException:
        with loop.lock:
            for connection in made:
                connection.close()
        raise
    return made[0]


def release(connection: Connection, *, spent: bool = False) -> None:
    """Close a box. With `spent`, its last job is over, so the closing can wait a moment."""
    with loop.lock:
        _in_use.discard(connection)
        if spent and not connection.problem:
            loop.later(_AFTER_RUN, connection.close, lax=True)
        else:
            connection.close()
        if bucket := _buckets.get(connection.blueprint):
            bucket.last_kind, bucket.released_at = connection.first_kind, time.monotonic()
            bucket.refill(_AFTER_RUN)


def drain() -> None:
    """Drop the spares, and wait until every box that is not in use is gone."""
    with loop.lock:
        for bucket in list(_buckets.values()):
            bucket.close()
    waiting.block(_refilled.until(lambda: not _refilling))
    for connection in connections.live - _in_use:
        with loop.lock:
            connection.close()
        waiting.block(connection.condition.until(lambda: connection.released))  # noqa: B023


def cap() -> int:
    """How many sandboxes the operator lets live at once, or 0 for any number."""
    return _setting("RINGFENCE_MAX_SANDBOXES", 0)


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise PolicyError(f"{name}: {text!r} is not a whole number; set it to one, such as 8")
    return int(text) if text else default


@atexit.register
def end_all() -> None:
    with loop.lock:
        for bucket in _buckets.values():
            bucket.open = False
        for connection in list(connections.live):
            connection.fail("the program is exiting")


def _forget_in_child() -> None:
    for connection in connections.live:
        connection.forget()
    connections.live.clear()
    _buckets.clear()
    _in_use.clear()
    _refilling.clear()


portable.after_fork(_forget_in_child)
