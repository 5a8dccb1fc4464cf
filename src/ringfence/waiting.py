"""Lets one coroutine serve a blocking caller, asyncio, and the background loop.

Every operation is a coroutine. Under `block` it never suspends: where it has to wait, its thread
sleeps. Under asyncio or `start` it suspends, and takes no thread. The wrappers at the end of
this file make the synchronous API from the asynchronous one.

`block` also defers Ctrl-C until the operation next waits. Python raises KeyboardInterrupt
between any two steps, such as making a box and recording it, but an operation can clean up only
where it waits. A program that handles SIGINT itself is left alone.
"""

from __future__ import annotations

import _signal  # `signal` costs ten times as much, in enums.
import _thread
import contextlib
import functools
import threading
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from functools import partial
from types import FrameType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ringfence import loop
from ringfence.platform import CAN_DEFER_INTERRUPTS, portable

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

GRACE = 1.0  # most seconds that Ctrl-C is deferred, in a callback or other work that never waits
_MOMENT = 0.001


# Deferring Ctrl-C


class _InterruptState(threading.local):
    """Whether Ctrl-C is being deferred. Only the main thread's is ever set."""

    deferring = pressed = False
    due: list[bool] | None = None  # Whoever empties it raises, so that only one does.


_state = _InterruptState()
_usual_handler: Callable[[int, FrameType | None], object] = _signal.default_int_handler


def spare_imports() -> None:
    """Keep Ctrl-C out of importlib, for the command line, which also imports between calls."""
    global _usual_handler
    if _signal.getsignal(_signal.SIGINT) is _usual_handler:
        _usual_handler = _interrupt
        _signal.signal(_signal.SIGINT, _interrupt)


def _defer_interrupts() -> bool:
    """Start deferring Ctrl-C, if this thread can. After True, call `_stop_deferring`."""
    # `_on_interrupt` is still installed if a second press cut `_stop_deferring` short.
    if _signal.getsignal(_signal.SIGINT) not in (_usual_handler, _on_interrupt):
        return False
    if not CAN_DEFER_INTERRUPTS or threading.current_thread() is not threading.main_thread():
        return False
    _state.pressed, _state.deferring = False, True
    try:
        _signal.signal(_signal.SIGINT, _on_interrupt)
    except ValueError:  # This isn't the main interpreter.
        return False
    return True


def _stop_deferring() -> None:
    if _signal.getsignal(_signal.SIGINT) is _on_interrupt:  # A callback may have set its own.
        _signal.signal(_signal.SIGINT, _usual_handler)
    _state.deferring = False
    _raise_if_due()


def _wait_interruptibly(latch: _thread.LockType) -> None:
    """Acquire `latch`. Ctrl-C is raised during this wait, and not deferred."""
    deferring = _state.deferring
    try:
        _state.deferring = False
        _raise_if_due()
        while not latch.acquire(True, portable.LONGEST_WAIT):
            pass
    finally:
        _state.deferring = deferring


def _interrupt(number: int, frame: FrameType | None) -> None:
    # In importlib, it can be swallowed with the import lock held, which hangs other threads.
    if not (frame and frame.f_code.co_filename.startswith("<frozen importlib.")):
        raise KeyboardInterrupt
    _thread.start_new_thread(_resend_later, ([True], _thread.get_ident(), _MOMENT))


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    is_first, _state.pressed = not _state.pressed, True
    if not (_state.deferring and is_first):
        _take(_state.due)
        return _interrupt(number, frame)
    _state.due = [True]
    # Unlike `threading`, this takes no lock that the interrupted code may hold.
    _thread.start_new_thread(_resend_later, (_state.due, _thread.get_ident(), GRACE))


def _resend_later(due: list[bool], thread: int, delay: float) -> None:
    time.sleep(delay)
    if _take(due):
        _signal.pthread_kill(thread, _signal.SIGINT)


def _raise_if_due() -> None:
    if _state.due and _take(_state.due):
        raise KeyboardInterrupt


def _take(due: list[bool] | None) -> bool:
    try:
        return due is not None and due.pop()
    except IndexError:
        return False


# Driving coroutines


class _Driver(threading.local):
    current: object = None  # _BLOCKING, a Task, or None for asyncio


_driver = _Driver()
_BLOCKING = object()


class Cancelled(BaseException):
    """Raised inside a `Task` that was cancelled."""


def block(operation: Awaitable[T]) -> T:
    """Run an operation to its end on this thread."""
    defers = not is_blocking() and _defer_interrupts()
    outer, _driver.current = _driver.current, _BLOCKING
    try:
        next(operation.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _driver.current = outer
        if defers:
            _stop_deferring()
    raise RuntimeError("an operation suspended; an async callback needs ringfence.aio")


def is_blocking() -> bool:
    return _driver.current is _BLOCKING


class Condition:
    """Wakes the coroutines that wait for some state to change. Notify with the loop's lock held."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[Callable[[], object]] = []

    def notify_all(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for wake in waiters:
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
                condition._waiters.append(waiter.wake)
        try:
            await waiter
        finally:
            with loop.lock:
                for condition in conditions:
                    if waiter.wake in condition._waiters:
                        condition._waiters.remove(waiter.wake)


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
            with contextlib.suppress(RuntimeError):  # The waiter's event loop has closed.
                self._future.get_loop().call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def __await__(self) -> Generator[Any, None, None]:
        if self._driver is _BLOCKING:
            _wait_interruptibly(self._latch)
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
        self._waiter: _Waiter | None = None
        loop.call_soon(self._step)

    def cancel(self) -> None:
        with loop.lock:
            self._cancelling = True
            if self._waiter:
                self._waiter.wake()

    def _step(self) -> None:
        with loop.lock:
            cancelling, self._cancelling, self._waiter = self._cancelling, False, None
        _driver.current = self
        try:
            waiter = (
                self._coroutine.throw(Cancelled()) if cancelling else self._coroutine.send(None)
            )
        except BaseException as end:
            self._settle(partial(_unwrap, end))
        else:
            with loop.lock:
                self._waiter = waiter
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


# Synchronous wrappers. A wrapper object holds the asynchronous one in `_wrapped`.


def function(asynchronous: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(asynchronous)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        return block(asynchronous(*args, **keywords))

    return call


def converted(
    asynchronous: Callable[Concatenate[Any, P], U], convert: Callable[[U], T]
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(asynchronous)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return convert(asynchronous(self._wrapped, *args, **keywords))

    return call


def method(
    asynchronous: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    return converted(asynchronous, block)


def iterate(source: AsyncIterator[T]) -> Generator[T, None, None]:
    try:
        while True:
            yield block(anext(source))
    except StopAsyncIteration:
        return
    finally:
        block(source.aclose())  # type: ignore[attr-defined]


@contextlib.contextmanager
def enter(manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
    """An async context manager as a blocking one. `manager` must swallow no exception."""
    value = block(manager.__aenter__())
    try:
        yield value
    finally:
        block(manager.__aexit__(None, None, None))


def attribute(name: str) -> Any:
    return property(lambda self: getattr(self._wrapped, name))
