"""A box in use: it starts runs under one policy, until it is closed or its lifetime ends."""

from __future__ import annotations

import codecs
import dataclasses
import inspect
import itertools
import time
import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

from ringfence.errors import SandboxError
from ringfence.events import Event
from ringfence.policy import Policy, RunLimits, format_time
from ringfence.result import Denial, Result, Usage
from ringfence.sandbox import loop, orders, pool, waiting
from ringfence.sandbox.link import Link
from ringfence.sandbox.monitor import WARNING_SHARE, Monitor
from ringfence.sandbox.orders import Order, StrPath
from ringfence.sandbox.reporter import Reporter
from ringfence.sandbox.run import Run
from ringfence.sandbox.tripwire import Tripwire

OnOutput: TypeAlias = Callable[[str, str], object]
OnEvent: TypeAlias = Callable[[Event], object]


class Session:
    def __init__(
        self, policy: Policy, link: Link, on_event: OnEvent | None, opened_at: float
    ) -> None:
        self.policy = policy
        self.link = link
        self.reporter = Reporter(on_event)
        self.monitor = Monitor(link, policy, self.reporter)
        self._opened_at, self._closed_at = opened_at, 0.0
        self._scripts = itertools.count(1)
        self.single_use = False
        self._tripwire = Tripwire(link.blueprint) if link.blueprint.watched else None
        self._timers: list[loop.Timer] = []
        if lifetime := policy.lifetime:
            spent = time.monotonic() - opened_at
            early = WARNING_SHARE * lifetime
            with loop.lock:
                self._timers = [
                    loop.later(
                        early - spent, lambda: self.monitor.warn("lifetime", early, lifetime, set())
                    ),
                    loop.later(lifetime - spent, self._expire),
                ]

    @classmethod
    async def open(
        cls, policy: Policy, on_event: OnEvent | None = None, earlier: Session | None = None
    ) -> Session:
        """A session that follows an `earlier` one gets what is left of its lifetime."""
        link = await pool.acquire(policy)
        return cls(policy, link, on_event, earlier._opened_at if earlier else time.monotonic())

    def require_open(self) -> None:
        if self.link.problem:
            raise SandboxError(self.link.problem)

    def complete(
        self, order: Order, env: Mapping[str, str] | None = None, cwd: StrPath | None = None
    ) -> Order:
        order["env"] = orders.variables(self.policy, env)
        if cwd is not None:
            order["cwd"] = orders.folder(cwd)
        if "name" in order and (number := next(self._scripts)) > 1:
            order["name"] = order["name"].replace(".", f"{number}.")
        if order["kind"] == "python":
            order["argv"] = [self.link.blueprint.python]
        return order

    def begin(self, order: Order, limits: RunLimits, *, streamed: bool) -> Run:
        run = Run(self.monitor, limits, streamed=streamed)
        with loop.lock:
            self.require_open()
            run.start(order)
        return run

    async def execute(
        self, order: Order, limits: RunLimits, stdin: bytes | None, on_output: OnOutput | None
    ) -> Result:
        order["no_input"] = stdin is None
        with loop.lock:
            run = self.begin(order, limits, streamed=on_output is not None)
            if stdin is not None:
                run.job.write(stdin)
                run.job.write(None)
        return await self.follow(run, on_output)

    async def follow(self, run: Run, on_output: OnOutput | None) -> Result:
        """Wait for the result. If that is interrupted in any way, the run is ended."""
        try:
            if on_output:
                text = TextStreams()
                while chunk := await run.next_chunk():
                    await _call(on_output, *text.decode(*chunk))
                for rest in text.finish():
                    await _call(on_output, *rest)
            result = await run.result()
        except GeneratorExit:
            raise
        except BaseException:
            await run.abandon()
            raise
        if self._tripwire and (found := self._report(self._tripwire.after_run())):
            result = dataclasses.replace(result, denials=[*result.denials, *found])
        await self.reporter.flush()
        return result

    async def look_for_planted_files(self) -> None:
        """Call this once nothing runs any more."""
        tripwire, self._tripwire = self._tripwire, None
        if tripwire and self.monitor.used:
            for found in self._report(await waiting.offload(tripwire.on_close)):
                if not self.reporter.is_heard:
                    warnings.warn(f"{found.target!r} is new or changed; {found.fix}", stacklevel=1)

    def _report(self, denials: list[Denial]) -> list[Denial]:
        with loop.lock:
            for denial in denials:
                self.reporter.emit("denial", kind=denial.kind, target=denial.target, fix=denial.fix)
        return denials

    def usage(self) -> Usage:
        with loop.lock:
            sample = self.monitor.refresh()
        age = (self._closed_at or time.monotonic()) - self._opened_at
        return Usage(age, sample.cpu_time, self.monitor.peak_memory)

    def close(self, reason: str = "cancelled", problem: str = "the sandbox is closed") -> None:
        """End everything in the box. `link.released` tells when nothing is left of it."""
        with loop.lock:
            self._closed_at = self._closed_at or time.monotonic()
            for timer in self._timers:
                timer.cancel()
            for run in self.monitor.runs:
                if not run.done:
                    run.reason = run.reason or reason
            if self.link.jobs or not self.single_use:
                self.link.fail(problem)
                self.monitor.schedule()
            pool.release(self.link, spent=self.single_use)

    def _expire(self) -> None:
        if self.single_use and self.monitor.runs:
            return self.monitor.runs[0].stop("lifetime")  # Its files may yet be collected.
        lifetime = format_time(self.policy.lifetime or 0)
        self.close("lifetime", f"the sandbox reached its lifetime of {lifetime}; raise `lifetime`")


class TextStreams:
    """Decodes each stream on its own, so that a character split between chunks stays whole."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}

    def decode(self, stream: str, data: bytes) -> tuple[str, str]:
        return stream, self._decoders[stream].decode(data)

    def finish(self) -> list[tuple[str, str]]:
        return [(name, decoder.decode(b"", True)) for name, decoder in self._decoders.items()]


async def _call(on_output: OnOutput, stream: str, text: str) -> None:
    if text and inspect.isawaitable(answer := on_output(stream, text)):
        await answer
