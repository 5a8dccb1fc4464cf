"""A sandbox that lasts. `blocking.Sandbox` is made from this class."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Self

from ringfence.errors import PolicyError, SandboxError
from ringfence.policy import Policy, resolve, run_limits
from ringfence.result import Change, Result, Usage
from ringfence.sandbox import loop, orders, review, waiting
from ringfence.sandbox.approver import Approve
from ringfence.sandbox.capture import Capture
from ringfence.sandbox.interpreter import Interpreter
from ringfence.sandbox.orders import Command, StrPath
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.session import Hooks, OnEvent, OnOutput, Session
from ringfence.sandbox.shell import Shell

if TYPE_CHECKING:
    from pathlib import Path

    from ringfence.changes.baseline import Baseline
    from ringfence.sandbox.files import AsyncFiles
    from ringfence.sandbox.snapshots import Seed

SPAWN_KEEPS = 4 << 20  # of output that has no limit, from its start and its end, in a Result


class AsyncSandbox:
    """A sandbox that lasts until it is closed. Any policy field can be given as a keyword."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        snapshot: StrPath | None = None,
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        **fields: object,
    ) -> None:
        self.policy = resolve(policy, fields)
        self.id = os.urandom(8).hex()
        self._snapshot = snapshot
        self._hooks = Hooks(on_event, approve)
        self._opened: Session | None = None
        self._closed = False
        self._rollbacks = waiting.Turns()
        # What a rollback goes back to, if that isn't the workspace as a new sandbox finds it.
        self._start_state: tuple[Seed, Baseline] | None = None

    @classmethod
    async def open(
        cls,
        policy: Policy | None = None,
        *,
        snapshot: StrPath | None = None,
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        **fields: object,
    ) -> Self:
        return await cls(
            policy, snapshot=snapshot, on_event=on_event, approve=approve, **fields
        ).__aenter__()

    async def __aenter__(self) -> Self:
        if self._opened is None:
            self._closed = False
            try:
                await self._start()
                if (path := self._snapshot) is not None:
                    await self._restore(path)
            except BaseException:
                await self.close()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _start(self) -> None:
        since, earlier = time.time_ns(), self._opened
        self._opened = session = await Session.open(self.policy, self._hooks, earlier)
        self._shell, self._interpreter = Shell(session), Interpreter(session)
        self._review = review.Review(session, since)
        if self._closed:  # while the session was being opened
            raise SandboxError("the sandbox is closed")
        if review.is_overlay(self.policy):
            await review.fence(since)

    async def _restore(self, path: StrPath) -> None:
        from ringfence.sandbox import snapshots

        async with self._seeding() as seed:
            self._review.date_back(await snapshots.restore(self._session, path, seed))

    @contextlib.asynccontextmanager
    async def _seeding(self) -> AsyncIterator[Seed]:
        from ringfence.sandbox.snapshots import Seed

        seed = Seed()
        try:
            yield seed
            self._start_state = seed, await self._review.baseline()
            self._session.require_open()
        except BaseException:
            seed.close()
            raise

    def _drop_start_state(self) -> None:
        held, self._start_state = self._start_state, None
        if held:
            held[0].close()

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

    @property
    def files(self) -> AsyncFiles:
        """The files as the sandbox sees them."""
        from ringfence.sandbox.files import AsyncFiles

        return AsyncFiles(lambda: self._session)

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

    async def shell(
        self, /, line: str, *, on_output: OnOutput | None = None, **limits: object
    ) -> Result:
        """Run a line in the one persistent shell. Both of its streams come as `stdout`."""
        chosen = run_limits(self.policy, limits)
        self._session.require_open()
        return await self._shell.run(line, chosen, on_output)

    async def run_cell(
        self,
        /,
        code: str,
        *,
        language: str = "python",
        on_output: OnOutput | None = None,
        **limits: object,
    ) -> Result:
        """Run code in the one persistent interpreter, as a notebook would."""
        language = orders.language_named(language)
        if language == "bash":
            return await self.shell(code, on_output=on_output, **limits)
        if language != "python":
            raise PolicyError(f"language: cells are python or bash; use run_code for {language}")
        chosen = run_limits(self.policy, limits)
        self._session.require_open()
        return await self._interpreter.run(code, chosen, on_output)

    async def spawn(
        self,
        /,
        command: Command,
        *,
        pty: bool | tuple[int, int] = False,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        **limits: object,
    ) -> AsyncProcess:
        """Start something that runs long. Per-run limits apply only if they are given here.

        With `pty`, true or rows and columns, it gets a terminal, and all its output is `stdout`.
        """
        order = self._session.complete(orders.for_command(command), env, cwd)
        if pty:
            order["terminal"] = orders.terminal_size(pty)
            order["env"].setdefault("TERM", "xterm-256color")
        chosen = run_limits(
            self.policy, {"timeout": None, "cpu_time": None, "output": None} | limits
        )
        with loop.lock:
            run = self._session.begin(order, chosen, streamed=True)
            run.in_background, run.paced = True, False
            if "output" not in limits:
                run.capture = Capture(SPAWN_KEEPS, keep_tail=True)
        return AsyncProcess(self._session, run, bool(pty))

    async def changes(self) -> list[Change]:
        """What the sandbox has done to its workspace and has not committed, by path."""
        self._session.require_open()
        return await self._review.use(lambda transaction: transaction.changes())

    async def diff(self) -> str:
        """The changes as a patch that `git apply` takes."""
        self._session.require_open()
        return await self._review.use(lambda transaction: transaction.diff())

    async def commit(self, paths: Iterable[StrPath] | StrPath | None = None) -> list[Change]:
        """Apply the changes, or those at and beneath `paths`, to the host's folder.

        Raises `Conflict`, with nothing applied, if one of those files was edited there meanwhile.
        """
        self._session.require_open()
        applied = await self._review.use(lambda transaction: transaction.commit(paths))
        if applied:
            self._drop_start_state()  # What a rollback goes back to is now the folder itself.
        return applied

    async def rollback(self) -> None:
        """Drop every change that is not committed. All processes end, and all else is as new."""
        async with self._rollbacks:
            self._session.require_open()
            await self._review.use(lambda transaction: None)
            try:
                await self._end()
                await self._start()
                if self._start_state:
                    seed, baseline = self._start_state
                    self._review.adopt(baseline)
                    await seed.plant(self._session)
            except BaseException as error:
                was_closed = self._closed
                await self.close()
                if was_closed and isinstance(error, Exception):
                    raise SandboxError("the sandbox is closed") from None
                raise

    async def snapshot(self, path: StrPath | None = None) -> Path:
        """Save the workspace's files, for `Sandbox(snapshot=...)`, and return the file's path."""
        from ringfence.sandbox import snapshots

        return await snapshots.save(self._session, path, await self._review.origin())

    async def fork(self, /, **fields: object) -> AsyncSandbox:
        """A new sandbox that starts with a copy of this one's workspace."""
        from ringfence.sandbox import snapshots

        self._session.require_open()
        if self.policy.workspace and self.policy.workspace_mode == "write":
            fields = {"workspace_mode": "overlay"} | fields
        branch = await AsyncSandbox.open(resolve(self.policy, fields), **self._hooks._asdict())
        try:
            if review.is_overlay(self.policy) and branch._review.root == self._review.root:
                # Its changes are as old as ours, and so is what they could overwrite.
                branch._review.adopt(await self._review.baseline())
            async with branch._seeding() as seed:
                await snapshots.copy(self._session, branch._session, seed)
        except BaseException:
            await branch.close()
            raise
        return branch

    async def expose(self, port: int, host_port: int | None = None) -> tuple[str, int]:
        """An address on the host's loopback that leads to `port` inside, listening yet or not."""
        return self._session.expose(port, host_port)

    async def usage(self) -> Usage:
        """What the sandbox has used since it opened."""
        return self._session.usage()

    async def close(self) -> None:
        """End every process and drop every file. Changes to an overlay are not applied."""
        self._closed = True
        try:
            await self._end()
        finally:
            self._drop_start_state()

    async def _end(self) -> None:
        if session := self._opened:
            await self._review.close()
            session.close()
            await session.link.bell.until(lambda: session.link.released)
            await session.look_for_planted_files()
            await session.reporter.flush()
