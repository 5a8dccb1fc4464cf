"""Waiting, written once for threads, for asyncio and for our own loop.

Every operation is a coroutine. Under `block` it never suspends: where it has to wait, it puts
its thread to sleep. Under asyncio or `start` it suspends instead, and takes no thread.

Ctrl-C in a synchronous call, kept until the call next waits.

Python raises KeyboardInterrupt between any two steps, such as making a box and noting it down.
Every operation can be cancelled where it waits, so that is where it is raised instead. A program
that handles SIGINT itself is left alone.

Makes the synchronous API from the asynchronous one, so that there is only one to keep.

A synchronous object holds its asynchronous twin in `_twin`.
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

from ringfence.platform import portable
from ringfence.sandbox.runtime import loop

GRACE = 1.0  # seconds that it is kept at most, in a callback or other work that doesn't wait
_MOMENT = 0.001


class _State(threading.local):
    """Only the main thread's is ever set."""

    keeping = struck = False
    due: list[bool] | None = None  # Whoever empties it raises, so that only one does.


_state = _State()
_at_rest: Callable[[int, FrameType | None], object] = _signal.default_int_handler


def spare_imports() -> None:
    """For our own command, which also imports between calls: keep Ctrl-C out of importlib."""
    global _at_rest
    if _signal.getsignal(_signal.SIGINT) is _at_rest:
        _at_rest = _interrupt
        _signal.signal(_signal.SIGINT, _interrupt)


def keep() -> bool:
    """Begin, if it applies here. If it returns true, call `_stop_keeping`."""
    # Ours is still there if a second press cut `_stop_keeping` short.
    if _signal.getsignal(_signal.SIGINT) not in (_at_rest, _on_interrupt):
        return False
    if portable.WINDOWS or threading.current_thread() is not threading.main_thread():
        return False
    _state.struck, _state.keeping = False, True
    try:
        _signal.signal(_signal.SIGINT, _on_interrupt)
    except ValueError:  # This isn't the main interpreter.
        return False
    return True


def _stop_keeping() -> None:
    if _signal.getsignal(_signal.SIGINT) is _on_interrupt:  # A callback may have set its own.
        _signal.signal(_signal.SIGINT, _at_rest)
    _state.keeping = False
    _raise_if_due()


def wait(latch: _thread.LockType) -> None:
    """Acquire it, and be open to Ctrl-C meanwhile."""
    keeping = _state.keeping
    try:
        _state.keeping = False
        _raise_if_due()
        while not latch.acquire(True, portable.LONGEST_WAIT):
            pass
    finally:
        _state.keeping = keeping


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Raised in there, it can be swallowed with the import lock held, which hangs other threads.
    if not (frame and frame.f_code.co_filename.startswith("<frozen importlib.")):
        raise KeyboardInterrupt
    _thread.start_new_thread(_insist, ([True], _thread.get_ident(), _MOMENT))


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    is_first, _state.struck = not _state.struck, True
    if not (_state.keeping and is_first):
        _take(_state.due)
        return _interrupt(number, frame)
    _state.due = [True]
    # Unlike `threading`, this takes no lock that the interrupted code may hold.
    _thread.start_new_thread(_insist, (_state.due, _thread.get_ident(), GRACE))


def _insist(due: list[bool], thread: int, delay: float) -> None:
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


T = TypeVar("T")


class _Driver(threading.local):
    current: object = None  # _BLOCKING, a Task, or None for asyncio


_driver = _Driver()
_BLOCKING = object()


class Cancelled(BaseException):
    """Raised inside a `Task` that was cancelled."""


def block(operation: Awaitable[T]) -> T:
    """Run an operation to its end on this thread."""
    keeps = not is_blocking() and keep()
    outer, _driver.current = _driver.current, _BLOCKING
    try:
        next(operation.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _driver.current = outer
        if keeps:
            _stop_keeping()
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
            wait(self._latch)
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


P = ParamSpec("P")
U = TypeVar("U")


def function(twin: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(twin)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        return block(twin(*args, **keywords))

    return call


def converted(
    twin: Callable[Concatenate[Any, P], U], convert: Callable[[U], T]
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(twin)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return convert(twin(self._twin, *args, **keywords))

    return call


def method(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    return converted(twin, block)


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
    """For a manager that swallows no exception."""
    value = block(manager.__aenter__())
    try:
        yield value
    finally:
        block(manager.__aexit__(None, None, None))


def attribute(name: str) -> Any:
    return property(lambda self: getattr(self._twin, name))
