"""The background threads of the caller's process: one event loop, and pools for blocking work.

The loop's thread reads every sandbox's channel and keeps every deadline. `lock` guards all
sandbox state. It is held during the callbacks of `watch` and `later`, and not during those of
`call_soon` or of a pool.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import queue
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from ringfence.platform import portable

Callback: TypeAlias = Callable[[], None]
_Work: TypeAlias = tuple[Callback, Callback | None]
_Inbox: TypeAlias = queue.SimpleQueue[_Work]

_IDLE_TIME = 5.0  # seconds until a pool's unused thread ends


def guarded(callback: Callable[..., None], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:
        # A bug in one sandbox's handling must not leave all the others unwatched.
        sys.excepthook(*sys.exc_info())


class ThreadPool:
    """Runs callbacks on at most `most` threads, which start when needed and end when idle.

    They are daemons, unlike an executor's, so a callback that hangs never delays the process's
    exit. A forked child starts with an empty pool.
    """

    def __init__(self, name: str, most: float) -> None:
        self._name, self._most = name, most
        self._reset()
        portable.after_fork(self._reset)

    def _reset(self) -> None:
        self._guard = threading.Lock()
        self._threads = 0
        self._idle: list[_Inbox] = []  # The last is used first, so that the others can expire.
        self._backlog: deque[_Work] = deque()

    def submit(self, callback: Callback, then: Callback | None = None) -> None:
        """Run `callback`, and next `then`, which must be brief.

        The thread counts as free before `then`, so a caller that `then` wakes can use it again.
        """
        with self._guard:
            if self._idle:
                inbox = self._idle.pop()
            elif self._threads < self._most:
                inbox = queue.SimpleQueue()
                threading.Thread(
                    target=self._serve, args=[inbox], name=self._name, daemon=True
                ).start()
                self._threads += 1
            else:
                return self._backlog.append((callback, then))
            inbox.put((callback, then))

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                callback, then = inbox.get(timeout=_IDLE_TIME)
            except queue.Empty:
                with self._guard:
                    if inbox in self._idle:  # If not, work has just been put in it.
                        self._threads -= 1
                        return self._idle.remove(inbox)
                continue
            guarded(callback)
            with self._guard:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)
            if then:
                guarded(then)
            del callback, then  # An idle thread must keep nothing alive.


_LONGEST_SLEEP = 3600.0
# Waking the loop's thread costs a short run a tenth of its time. So for a while after each run the
# thread polls, often enough that setting the next run's timers needn't wake it.
_POLL_INTERVAL, _POLLING_TIME = 0.01, 1.0

lock = threading.RLock()


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class _Loop:
    def __init__(self) -> None:
        self.selector = portable.Selector()
        self.timers: list[tuple[float, int, Timer]] = []
        self.ready: deque[Callback] = deque()
        self.serial = itertools.count()
        self.wakes_at = 0.0  # when the thread will next wake by itself
        self.polls_until = 0.0
        self.compact_at = 1024
        self.wake_reader, self.wake_writer = portable.socket_pair()
        self.wake_writer.setblocking(False)
        self.selector.register(self.wake_reader, selectors.EVENT_READ, self._drain_wakeups)
        self.thread = threading.Thread(target=self._run, name="ringfence", daemon=True)
        self.thread.start()

    def wake_by(self, when: float) -> None:
        if when < self.wakes_at:
            self.wakes_at = 0.0
            with contextlib.suppress(BlockingIOError):
                self.wake_writer.send(b"!")

    def _drain_wakeups(self, events: int) -> None:
        self.wake_reader.recv(4096)

    def _run(self) -> None:
        selector, timers = self.selector, self.timers
        while True:
            with lock:
                while timers and timers[0][2].callback is None:
                    heapq.heappop(timers)
                now = time.monotonic()
                wait = _POLL_INTERVAL if now < self.polls_until else _LONGEST_SLEEP
                wait = min(timers[0][0] - now, wait) if timers else wait
                wait = 0.0 if self.ready else max(0.0, wait)
                self.wakes_at = now + wait
            ready = selector.select(wait)
            with lock:
                self.wakes_at = 0.0
                watched = selector.get_map()
                for key, events in ready:
                    if watched.get(key.fd) is key:
                        guarded(key.data, events)
                now = time.monotonic()
                while timers and timers[0][0] <= now:
                    if callback := heapq.heappop(timers)[2].callback:
                        guarded(callback)
            if self.ready:
                guarded(self.ready.popleft())


_loop: _Loop | None = None


def _current() -> _Loop:
    global _loop
    _loop = _loop or _Loop()
    return _loop


def watch(
    fd: int, callback: Callable[[int], None], *, read: bool = True, write: bool = False
) -> None:
    """Call `callback` whenever `fd` can be read or written, as asked. Hold the lock."""
    selector = _current().selector
    events = selectors.EVENT_READ * read | selectors.EVENT_WRITE * write
    if not events:
        return unwatch(fd)
    (selector.modify if fd in selector.get_map() else selector.register)(fd, events, callback)


def unwatch(fd: int) -> None:
    with contextlib.suppress(KeyError):
        _current().selector.unregister(fd)


def later(seconds: float, callback: Callback, *, lax: bool = False) -> Timer:
    """Call `callback` after `seconds`. Hold the lock. A `lax` timer may be up to 10 ms late."""
    loop, timer, when = _current(), Timer(callback), time.monotonic() + seconds
    if len(loop.timers) > loop.compact_at:
        loop.timers[:] = sorted(entry for entry in loop.timers if entry[2].callback)
        loop.compact_at = 1024 + 2 * len(loop.timers)
    heapq.heappush(loop.timers, (when, next(loop.serial), timer))
    loop.wake_by(when + _POLL_INTERVAL * lax)
    return timer


def can_block() -> bool:
    """Whether the loop can run while this thread waits for it."""
    holds_lock: bool = lock._is_owned()  # type: ignore[attr-defined]
    is_loop = _loop is not None and threading.current_thread() is _loop.thread
    return not (sys.is_finalizing() or holds_lock or is_loop)


def poll_briefly() -> None:
    """Poll for a while in place of sleeping, since another run may come soon."""
    _current().polls_until = time.monotonic() + _POLLING_TIME


def call_soon(callback: Callback) -> None:
    """Do something brief on the loop's thread, without the lock."""
    with lock:
        loop = _current()
        loop.ready.append(callback)
        loop.wake_by(-1.0)


in_background = ThreadPool("ringfence-helper", most=32).submit
"""Do ringfence's own slow work on one of a few threads."""

on_free_thread = ThreadPool("ringfence-callback", most=math.inf).submit
"""Call the user's code, which may block for any time, and so never waits for a busy thread."""


def _forget_in_child() -> None:
    global _loop
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    if _loop:
        # Closing the child's copy leaves the parent's registrations; unregistering would not.
        _loop.selector.close()
        _loop.wake_reader.close()
        _loop.wake_writer.close()
    _loop = None


portable.after_fork(_forget_in_child)
