"""Runs the user's sync or async code against a deadline, for a sync or an async caller."""

from __future__ import annotations

import inspect
import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ringfence.loop import on_free_thread
from ringfence.platform import portable

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

_loop_lock = threading.Lock()
_loop: AbstractEventLoop | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """Errors travel as values, so that a tool's `TimeoutError` is never taken for the gate's."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


# Threads that are still at work for a caller who gave up. Python can't end them.
Overruns: TypeAlias = set[Future[Outcome]]


class Runner(ABC):
    async def run(
        self, function: Callable[[], object], seconds: float, overruns: Overruns
    ) -> Outcome | None:
        """Call `function`, and await what it returns if need be. None if it took too long."""
        deadline = time.monotonic() + seconds
        outcome: Outcome | None
        if inspect.iscoroutinefunction(function):
            outcome = attempt(function)
        else:
            outcome = await self._call(function, seconds, overruns)
        if outcome and inspect.isawaitable(outcome.value):
            outcome = await self.finish(outcome.value, deadline - time.monotonic())
        # A coroutine that blocks its loop can come back late with no timer having fired.
        return outcome if time.monotonic() <= deadline else None

    @abstractmethod
    async def finish(self, pending: Awaitable[object], seconds: float) -> Outcome | None:
        """Await `pending`, or cancel it and return None once the time is up."""

    @abstractmethod
    async def _call(
        self, function: Callable[[], object], seconds: float, overruns: Overruns
    ) -> Outcome | None: ...


class Blocking(Runner):
    """For a sync caller: sleeps, and never suspends. Coroutines go to `loop` while that runs."""

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        self._loop = loop

    @staticmethod
    def drive(steps: Coroutine[Any, Any, T]) -> T:
        try:
            steps.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise AssertionError("a blocking call suspended")

    async def finish(self, pending: Awaitable[object], seconds: float) -> Outcome | None:
        import asyncio

        here, loop = running_loop(), self._loop
        if loop is None or loop is here or not loop.is_running():
            loop = _own_loop()
        if loop is here:  # An async tool made a sync call, which holds up the gate's loop.
            bounded = Awaiting().finish(pending, seconds)
            return _wait(_start(lambda: asyncio.run(bounded)), seconds)
        deadline = time.monotonic() + seconds
        future = asyncio.run_coroutine_threadsafe(_settle(pending, deadline), loop)
        try:
            return _wait(future, seconds)
        finally:
            future.cancel()

    async def _call(
        self, function: Callable[[], object], seconds: float, overruns: Overruns
    ) -> Outcome | None:
        if seconds == math.inf:
            return attempt(function)
        future = _start(lambda: attempt(function))
        try:
            return _wait(future, seconds)
        finally:
            _note_overrun(future, overruns)


class Awaiting(Runner):
    async def finish(self, pending: Awaitable[object], seconds: float) -> Outcome | None:
        return await _within(_settle(pending, time.monotonic() + seconds), seconds)

    async def _call(
        self, function: Callable[[], object], seconds: float, overruns: Overruns
    ) -> Outcome | None:
        import asyncio

        future = _start(lambda: attempt(function))
        try:
            return await _within(asyncio.wrap_future(future), seconds)
        finally:
            _note_overrun(future, overruns)


def running_loop() -> AbstractEventLoop | None:
    asyncio = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if asyncio else None


def attempt(function: Callable[[], object]) -> Outcome:
    try:
        return Outcome(function())
    except BaseException as error:
        return Outcome(error=error)


async def _settle(pending: Awaitable[object], deadline: float) -> Outcome | None:
    if time.monotonic() > deadline:  # The loop was held up, and the caller has been told no.
        if inspect.iscoroutine(pending):
            pending.close()
        return None
    try:
        return Outcome(await pending)
    except BaseException as error:
        return Outcome(error=error)


def _wait(future: Future[Any], seconds: float) -> Outcome | None:
    try:
        outcome: Outcome | None = future.result(min(seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        return None
    except CancelledError as error:  # Its loop is closing.
        return Outcome(error=error)
    return outcome


async def _within(pending: Awaitable[Outcome | None], seconds: float) -> Outcome | None:
    import asyncio

    task = asyncio.ensure_future(pending)
    try:
        # Not `wait_for`, which would go on waiting for a tool that ignores its cancellation.
        await asyncio.wait([task], timeout=None if seconds == math.inf else seconds)
        return task.result() if task.done() else None
    finally:
        task.cancel()


def _note_overrun(future: Future[Outcome], overruns: Overruns) -> None:
    if not future.done():
        overruns.add(future)
        future.add_done_callback(overruns.discard)


def _start(work: Callable[[], T]) -> Future[T]:
    """Run `work`, which must not raise, on another thread, with this one's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = copy_context()
    results: list[T] = []
    on_free_thread(
        lambda: results.append(context.run(work)), then=lambda: future.set_result(results[0])
    )
    return future


def _own_loop() -> AbstractEventLoop:
    """The event loop for async tools whose caller has none that is free to run them."""
    import asyncio

    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="ringfence-tools", daemon=True).start()
        return _loop


def _forget_in_child() -> None:
    global _loop_lock, _loop
    _loop_lock, _loop = threading.Lock(), None


portable.after_fork(_forget_in_child)
