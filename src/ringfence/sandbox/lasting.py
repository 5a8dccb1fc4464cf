"""A sandbox that lasts. `blocking.Sandbox` is made from this class."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Self

from ringfence.errors import SandboxError
from ringfence.policy import Policy, resolve, run_limits
from ringfence.result import Result, Usage
from ringfence.sandbox import loop, orders
from ringfence.sandbox.capture import Capture
from ringfence.sandbox.orders import Command, StrPath
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.session import OnEvent, OnOutput, Session

SPAWN_KEEPS = 4 << 20  # of output that has no limit, from its start and its end, in a Result


class AsyncSandbox:
    """A sandbox that lasts until it is closed. Any policy field can be given as a keyword."""

    def __init__(
        self, policy: Policy | None = None, *, on_event: OnEvent | None = None, **fields: object
    ) -> None:
        self.policy = resolve(policy, fields)
        self.id = os.urandom(8).hex()
        self._on_event = on_event
        self._opened: Session | None = None

    @classmethod
    async def open(
        cls, policy: Policy | None = None, *, on_event: OnEvent | None = None, **fields: object
    ) -> Self:
        return await cls(policy, on_event=on_event, **fields).__aenter__()

    async def __aenter__(self) -> Self:
        self._opened = self._opened or await Session.open(self.policy, self._on_event)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise SandboxError(
                "the sandbox is not open; use `async with`, or `await AsyncSandbox.open()`"
            )
        return self._opened

    @property
    def cwd(self) -> str:
        """The workspace's path inside, where every run starts."""
        return self._session.link.blueprint.cwd

    @property
    def backend(self) -> str:
        return self._session.link.blueprint.backend

    @property
    def enforced(self) -> dict[str, str]:
        """Each restriction, and the mechanism that enforces it."""
        return self._session.monitor.enforced(run_limits(self.policy, {}))

    async def run(
        self,
        /,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        on_output: OnOutput | None = None,
        **limits: object,
    ) -> Result:
        """Run a command in a new process. A list is argv; a string goes to the shell."""
        order = self._session.complete(orders.for_command(command), env, cwd)
        chosen = run_limits(self.policy, limits)
        return await self._session.execute(order, chosen, orders.input_bytes(stdin), on_output)

    async def run_code(
        self,
        /,
        code: str,
        *,
        language: str = "python",
        stdin: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        on_output: OnOutput | None = None,
        **limits: object,
    ) -> Result:
        """Run code in a new process, as `python script.py` would."""
        order = self._session.complete(orders.for_code(code, language), env, cwd)
        chosen = run_limits(self.policy, limits)
        return await self._session.execute(order, chosen, orders.input_bytes(stdin), on_output)

    async def spawn(
        self,
        /,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        **limits: object,
    ) -> AsyncProcess:
        """Start something that runs long. Per-run limits apply only if they are given here."""
        order = self._session.complete(orders.for_command(command), env, cwd)
        chosen = run_limits(
            self.policy, {"timeout": None, "cpu_time": None, "output": None} | limits
        )
        with loop.lock:
            run = self._session.begin(order, chosen, streamed=True)
            run.in_background, run.paced = True, False
            if "output" not in limits:
                run.capture = Capture(SPAWN_KEEPS, keep_tail=True)
        return AsyncProcess(self._session, run)

    async def usage(self) -> Usage:
        """What the sandbox has used since it opened."""
        return self._session.usage()

    async def close(self) -> None:
        """End every process and drop every file. Changes to an overlay are not applied."""
        if session := self._opened:
            session.close()
            await session.link.bell.until(lambda: session.link.released)
            await session.reporter.flush()
