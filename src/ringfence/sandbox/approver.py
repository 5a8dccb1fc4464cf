"""Puts a sandbox's requests to the user's `approve` callback, one at a time, on another thread.

Only `True` within `ANSWER_TIME` approves. An error, any other value or a timeout refuses.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from ringfence import loop, waiting
from ringfence.events import Request
from ringfence.sandbox.reporter import Reporter

Approve: TypeAlias = Callable[[Request], bool | Awaitable[bool]]

ANSWER_TIME = 300.0


class Approver:
    def __init__(self, approve: Approve, reporter: Reporter) -> None:
        self._approve = approve
        self._reporter = reporter
        self._waiting: deque[tuple[Request, Callable[[bool], None]]] = deque()
        self._closed = False
        # An async callback belongs on the event loop that opened the sandbox.
        self._events: Any = None
        if not waiting.is_blocking() and (asyncio := sys.modules.get("asyncio")):
            self._events = asyncio._get_running_loop()

    def ask(self, request: Request, then: Callable[[bool], None]) -> None:
        """Queue `request`. Hold the loop's lock; `then` gets the answer once, with it held."""
        self._waiting.append((request, then))
        if len(self._waiting) == 1:
            self._ask_next()

    async def answer(self, request: Request) -> bool:
        answers: list[bool] = []
        condition = waiting.Condition()

        def on_answer(yes: bool) -> None:
            answers.append(yes)
            condition.notify_all()

        with loop.lock:
            self.ask(request, on_answer)
        try:
            await condition.until(lambda: answers)
        finally:
            with loop.lock:
                self._withdraw(request)
        return answers[0]

    def _withdraw(self, request: Request) -> None:
        """Drop a request whose caller has stopped waiting, so that it holds up no other."""
        if self._waiting and self._waiting[0][0] is request:
            self._conclude(False)
        else:
            self._waiting = deque(each for each in self._waiting if each[0] is not request)

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            self._waiting.popleft()[1](False)

    def _ask_next(self) -> None:
        question = self._waiting[0]

        def conclude(yes: bool) -> None:
            with loop.lock:
                if not self._waiting or self._waiting[0] is not question:
                    return
                timer.cancel()
                self._waiting.popleft()
                request, then = question
                self._reporter.emit(
                    "approval",
                    kind=request.kind,
                    target=request.target,
                    details=request.details,
                    approved=yes,
                )
                if self._waiting:
                    self._ask_next()
                then(yes)

        self._conclude: Callable[[bool], None] = conclude
        timer = loop.later(0 if self._closed else ANSWER_TIME, lambda: conclude(False))
        if not self._closed:
            loop.on_free_thread(lambda: conclude(self._call(question[0])))

    def _call(self, request: Request) -> bool:
        try:
            answer = self._approve(request)
            if inspect.isawaitable(answer):
                import asyncio

                pending = _awaited(answer)
                if self._events:
                    return asyncio.run_coroutine_threadsafe(pending, self._events).result() is True
                return asyncio.run(pending) is True
            return answer is True
        except BaseException as error:
            if type(error).__name__ != "CancelledError":  # The callback's event loop has ended.
                sys.excepthook(*sys.exc_info())
            return False


async def _awaited(answer: Awaitable[bool]) -> bool:
    return await answer
