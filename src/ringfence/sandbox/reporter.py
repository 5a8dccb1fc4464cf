"""Delivers a sandbox's events to the audit log, `logging` and the user's `on_event` callback.

Events are delivered in order, on a pool thread and never the loop's. Secrets are masked in
events, denials and the values of cells.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ringfence import loop
from ringfence.errors import RingfenceError
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.result import CellError, Denial, Result
from ringfence.waiting import Condition, Task

if TYPE_CHECKING:
    import logging

    from ringfence.audit import Recorder
    from ringfence.events import Event
    from ringfence.redaction import Redactor
    from ringfence.sandbox.connection import Connection

MAX_WAITING = 10_000  # Past this, the oldest are dropped; or, with an audit log, the sandbox ends.


def redactor_for(policy: Policy, secrets: Mapping[str, str]) -> Redactor | None:
    if not (secrets or policy.redact):
        return None
    from ringfence.redaction import Redactor

    return Redactor(secrets, patterns=policy.redact)


def prepare_audit_log(policy: Policy) -> None:
    """Make the log's file, which must exist before the box is built in order to be hidden."""
    if policy.audit:
        portable.refuse_on_windows("audit", "remove it and record what `on_event` gets")
        from ringfence.audit import Recorder

        Recorder(policy.audit).ready()


def mask_cell(result: Result, redactor: Redactor) -> Result:
    error = result.error and CellError(*map(redactor.text, dataclasses.astuple(result.error)))
    displays = [
        {
            kind: data if isinstance(data, bytes) else redactor.value(data)
            for kind, data in shown.items()
        }
        for shown in result.displays
    ]
    value, message = result.value and redactor.text(result.value), redactor.text(result.message)
    return dataclasses.replace(result, value=value, error=error, displays=displays, message=message)


def logger() -> logging.Logger | None:
    """The "ringfence" logger, if it is enabled. This never imports `logging`, which is slow."""
    if module := sys.modules.get("logging"):
        found: logging.Logger = module.getLogger("ringfence")
        return found if found.isEnabledFor(module.INFO) else None
    return None


class Reporter:
    def __init__(
        self,
        name: str,
        policy: Policy,
        connection: Connection,
        secrets: dict[str, str],
        callback: Callable[[Event], object] | None,
    ) -> None:
        self.has_callback = callback is not None
        self.redactor = redactor_for(policy, secrets)
        self.recorder: Recorder | None = None
        if policy.audit:
            from ringfence import audit

            backend = connection.blueprint.backend
            self.recorder = audit.Recorder(
                policy.audit, sandbox=name, policy=policy, backend=backend, secrets=secrets
            )
        self._callback = callback
        self._give_up = connection.fail
        self._recordings: list[Task[Result]] = []
        self._waiting: deque[tuple[str, dict[str, Any], float]] = deque(maxlen=MAX_WAITING)
        self._busy = False
        self._thread: int | None = None
        self._condition = Condition()

    @property
    def has_listeners(self) -> bool:
        return bool(self._callback or self.recorder or logger())

    def require_log(self) -> None:
        if self.recorder:
            self.recorder.ready()

    def emit(self, kind: str, /, **data: Any) -> None:
        """Queue an event. Hold the loop's lock."""
        if not self.has_listeners:
            return
        if self.recorder and len(self._waiting) == MAX_WAITING:
            return self._give_up(
                "the sandbox was ended, as the audit log could not keep up with it"
            )
        self._waiting.append((kind, data, time.time()))
        if not self._busy:
            self._busy = True
            loop.in_background(self._deliver)

    def emit_denial(self, denial: Denial, **more: object) -> None:
        """Queue a `denial` event. Hold the loop's lock."""
        self.emit("denial", **denial.to_dict(), allow=denial.allow, **more)

    def masked(self, denial: Denial) -> Denial:
        """`denial` with no secret in it. A fix that held one can no longer be applied."""
        if not self.redactor:
            return denial
        target, fix = self.redactor.text(denial.target), self.redactor.text(denial.fix)
        return Denial(denial.kind, target, fix, denial.allow if fix == denial.fix else None)

    def add_recording(self, task: Task[Result]) -> None:
        """Make `finish` wait for `task`, which records the end of a spawned program."""
        self._recordings = [*(each for each in self._recordings if not each.done), task]

    async def finish(self) -> None:
        for task in self._recordings:
            await task.condition.until(lambda: task.done)  # noqa: B023
        await self.flush()

    async def flush(self) -> None:
        """Wait until every event is delivered, unless the callback itself is the caller."""
        if self._busy and self._thread != threading.get_ident():
            await self._condition.until(lambda: not self._busy)

    def _deliver(self) -> None:
        self._thread = threading.get_ident()
        while True:
            with loop.lock:
                if not self._waiting:
                    self._busy, self._thread = False, None
                    return self._condition.notify_all()
                event = self._waiting.popleft()
            try:
                self._pass_on(*event)
            except BaseException:
                # There is no caller to raise it to, and the limits must go on being enforced.
                sys.excepthook(*sys.exc_info())

    def _pass_on(self, kind: str, data: dict[str, Any], when: float) -> None:
        from ringfence.events import Event

        event = Event(kind, data, when)
        if self.recorder:
            try:
                self.recorder.event(event.kind, event.data)
            except RingfenceError as error:
                with loop.lock:
                    self._give_up(f"the sandbox was ended: {error}")
        if self.redactor:
            event = Event(event.kind, self.redactor.value(event.data), event.time)
        if log := logger():
            from ringfence.audit import records

            # Logs get shipped elsewhere, so they are masked and capped as an audit record is.
            log.info(
                "%s {%s}",
                event.kind,
                records.event(event.kind, event.data, f'"time":{event.time}', ()),
            )
        if self._callback:
            self._callback(event)
