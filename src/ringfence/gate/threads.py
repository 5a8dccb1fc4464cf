"""The threads and the event loop that tools run on, so that a caller can stop waiting.

They are daemons, unlike an executor's: a tool that hangs must not keep the process from ending.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from ringfence.platform import portable

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_IDLE_TIME = 30.0

T = TypeVar("T")
_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_lock = threading.Lock()
_idle: list[_Inbox] = []
_loop: AbstractEventLoop | None = None


def start(work: Callable[[], T]) -> Future[T]:
    """Run `work`, which must not raise, on an idle thread or else a new one."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    with _lock:
        inbox = _idle.pop() if _idle else None
    if inbox is None:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=[inbox], name="ringfence-tool", daemon=True).start()
    context = copy_context()
    inbox.put((lambda: context.run(work), future))
    return future


def own_loop() -> AbstractEventLoop:
    import asyncio

    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="ringfence-tools", daemon=True).start()
        return _loop


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            work, future = inbox.get(timeout=_IDLE_TIME)
        except Empty:
            with _lock:
                if inbox in _idle:
                    return _idle.remove(inbox)
            continue  # Just taken, so work is on its way.
        result = work()
        with _lock:
            _idle.append(inbox)  # Before the caller wakes, so that its next call finds it.
        future.set_result(result)
        del work, future, result


def _forget() -> None:
    global _lock, _idle, _loop
    _lock, _idle, _loop = threading.Lock(), [], None


portable.after_fork(_forget)
