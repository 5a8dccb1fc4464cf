"""Waiting, written once for threads, for asyncio and for our own loop.

Every operation is a coroutine. Under `block` it never suspends: where it has to wait, it puts
its thread to sleep. Under asyncio or `start` it suspends instead, and takes no thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from ringfence.sandbox.runtime import interrupts, loop

T = TypeVar("T")


class _Driver(threading.local):
    current: object = None  # _BLOCKING, a Task, or None for asyncio


_driver = _Driver()
_BLOCKING = object()


class Cancelled(BaseException):
    """Raised inside a `Task` that was cancelled."""


def block(operation: Awaitable[T]) -> T:
    """Run an operation to its end on this thread."""
    keeps = not is_blocking() and interrupts.keep()
    outer, _driver.current = _driver.current, _BLOCKING
    try:
        next(operation.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _driver.current = outer
        if keeps:
            interrupts.end()
    raise RuntimeError("an operation suspended; an async callback needs ringfence.aio")


def is_blocking() -> bool:
    return _driver.current is _BLOCKING


class Condition:
    """Wakes those who wait for some state to change. Ring it with the loop's lock held."""

    __slots__ = ("_sleepers",)

    def __init__(self) -> None:
        self._sleepers: list[Callable[[], object]] = []

    def notify_all(self) -> None:
        if self._sleepers:
            sleepers, self._sleepers = self._sleepers, []
            for wake in sleepers:
                wake()

    def until(self, predicate: Callable[[], object]) -> Awaitable[None]:
        return _until([self], predicate)


async def _until(conditions: list[Condition], predicate: Callable[[], object]) -> None:
    while True:
        with loop.lock:
            if predicate():
                return
            waiter = _Waiter()
            for condition in conditions:
                condition._sleepers.append(waiter.wake)
        try:
            await waiter
        finally:
            with loop.lock:
                for condition in conditions:
                    if waiter.wake in condition._sleepers:
                        condition._sleepers.remove(waiter.wake)


class _Waiter:
    """One sleep, in the way of whatever drives the current coroutine."""

    def __init__(self) -> None:
        self._driver = _driver.current
        self._woken = False
        if self._driver is _BLOCKING:
            self._latch = threading.Lock()
            self._latch.acquire()
        elif self._driver is None:
            import asyncio

            self._future = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        if self._woken:
            return
        self._woken = True
        if self._driver is _BLOCKING:
            self._latch.release()
        elif isinstance(self._driver, Task):
            loop.call_soon(self._driver._step)
        else:
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                self._future.get_loop().call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def __await__(self) -> Generator[Any, None, None]:
        if self._driver is _BLOCKING:
            interrupts.wait(self._latch)
        elif self._driver is None:
            yield from self._future
        else:
            yield self


class _Outcome(Generic[T]):
    def __init__(self) -> None:
        self.done = False
        self.condition = Condition()
        self._error: BaseException | None = None

    def _settle(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        with loop.lock:
            self.done = True
            self.condition.notify_all()

    def __await__(self) -> Generator[Any, None, T]:
        yield from self.condition.until(lambda: self.done).__await__()
        if self._error is not None:
            raise self._error
        return self._value


class Task(_Outcome[T]):
    """A coroutine that runs on the background loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        self._coroutine = coroutine
        self._cancelling = False
        self._nap: _Waiter | None = None
        loop.call_soon(self._step)

    def cancel(self) -> None:
        with loop.lock:
            self._cancelling = True
            if self._nap:
                self._nap.wake()

    def _step(self) -> None:
        with loop.lock:
            cancelling, self._cancelling, self._nap = self._cancelling, False, None
        _driver.current = self
        try:
            waiter = (
                self._coroutine.throw(Cancelled()) if cancelling else self._coroutine.send(None)
            )
        except BaseException as end:
            self._settle(partial(_unwrap, end))
        else:
            with loop.lock:
                self._nap = waiter
                if self._cancelling:
                    waiter.wake()
        finally:
            _driver.current = None


def _unwrap(end: BaseException) -> Any:
    if isinstance(end, StopIteration):
        return end.value
    raise end


def start(coroutine: Coroutine[Any, Any, T]) -> Task[T]:
    return Task(coroutine)


async def first(tasks: Iterable[Task[Any]]) -> None:
    """Return when any of `tasks` is done."""
    tasks = list(tasks)
    await _until([task.condition for task in tasks], lambda: any(task.done for task in tasks))


class Lock:
    """A lock for coroutines, whatever drives them."""

    def __init__(self) -> None:
        self._taken = False
        self._condition = Condition()

    def _take(self) -> bool:
        free, self._taken = not self._taken, True
        return free

    async def __aenter__(self) -> None:
        await self._condition.until(self._take)

    async def __aexit__(self, *_: object) -> None:
        with loop.lock:
            self._taken = False
            self._condition.notify_all()


async def offload(work: Callable[[], T], *, finish: bool = False) -> T:
    """Do something that blocks, without holding up an event loop.

    The work can't be cancelled. With `finish`, a cancelled caller waits for it all the same.
    """
    if is_blocking():
        return work()
    outcome: _Outcome[T] = _Outcome()
    loop.in_background(lambda: outcome._settle(work))
    try:
        return await outcome
    finally:
        if finish:
            await outcome.condition.until(lambda: outcome.done)


async def sleep(seconds: float) -> None:
    rest: _Outcome[None] = _Outcome()
    with loop.lock:
        timer = loop.later(seconds, lambda: rest._settle(lambda: None))
    try:
        await rest
    finally:
        timer.cancel()
