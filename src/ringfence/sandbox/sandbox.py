"""`AsyncSandbox`: a sandbox that takes many calls. sync.py makes `Sandbox` from it."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Self

from ringfence import loop, waiting
from ringfence.errors import SandboxError
from ringfence.policy import Policy, resolve, run_limits
from ringfence.result import Change, Denial, Result, Usage
from ringfence.sandbox import elevation, job_specs
from ringfence.sandbox.admission import Call
from ringfence.sandbox.approver import Approve
from ringfence.sandbox.files import review
from ringfence.sandbox.job_specs import Command, StrPath
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.repls import Repls
from ringfence.sandbox.session import Hooks, OnEvent, OnOutput, Session

if TYPE_CHECKING:
    from pathlib import Path

    from ringfence.gate import Grant
    from ringfence.sandbox.files.api import AsyncFiles
    from ringfence.sandbox.files.snapshots import Seed
    from ringfence.workspace import Transaction
    from ringfence.workspace.baseline import Baseline
    from ringfence.workspace.pending import PendingSet
    from ringfence.workspace.refs import RefChange

_MAX_REPORTED, _MAX_WARNED = 100, 10  # paths that a commit left out


class AsyncSandbox:
    """A sandbox that lasts until it is closed. Any policy field can be given as a keyword."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        snapshot: StrPath | None = None,
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        grant: Grant | None = None,
        **fields: object,
    ) -> None:
        self._policy = resolve(policy, fields)
        self.id = os.urandom(8).hex()
        self._snapshot = snapshot
        self._hooks = Hooks(on_event, approve, grant)
        self._opened: Repls | None = None
        self._elevated: Repls | None = None
        self._closed = False
        self._rollbacks = waiting.Lock()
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
        grant: Grant | None = None,
        **fields: object,
    ) -> Self:
        return await cls(
            policy, snapshot=snapshot, on_event=on_event, approve=approve, grant=grant, **fields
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
        since, earlier = time.time_ns(), self._opened.session if self._opened else None
        session = await Session.open(self._policy, self._hooks, name=self.id, earlier=earlier)
        self._opened = Repls(session)
        self._review = review.Review(session, since)
        if self._closed:  # while the session was being opened
            raise SandboxError("the sandbox is closed")
        if review.is_overlay(self.policy):
            await review.fence(since)

    async def _restore(self, path: StrPath) -> None:
        from ringfence.sandbox.files import snapshots

        async with self._seeding(snapshots.Seed()) as seed:
            self._review.date_back(await snapshots.restore(self._session, path, seed))

    @contextlib.asynccontextmanager
    async def _seeding(self, seed: Seed) -> AsyncIterator[Seed]:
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
    def _repls(self) -> Repls:
        if self._elevated and not self._elevated.session.connection.problem:
            return self._elevated
        if self._opened is None:
            raise SandboxError(
                "the sandbox is not open; use `async with`, or `await AsyncSandbox.open()`"
            )
        return self._opened

    @property
    def _session(self) -> Session:
        return self._repls.session

    @property
    def policy(self) -> Policy:
        """The policy that holds now, which is a wider one within `elevate`."""
        return self._session.policy if self._opened else self._policy

    @property
    def cwd(self) -> str:
        """The workspace's path inside, where every run starts."""
        return self._session.connection.cwd

    @property
    def backend(self) -> str:
        return self._session.connection.blueprint.backend

    @property
    def enforced(self) -> dict[str, str]:
        """Each restriction, and the mechanism that enforces it."""
        return self._session.monitor.enforced(run_limits(self.policy, {}))

    @property
    def files(self) -> AsyncFiles:
        """The files as the sandbox sees them."""
        from ringfence.sandbox.files.api import AsyncFiles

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
        chosen, data = run_limits(self.policy, limits), job_specs.input_bytes(stdin)
        call = Call("run", chosen, command=command, stdin=data, env=env, cwd=cwd)
        return await self._repls.run(call, on_output)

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
        chosen, data, code = (
            run_limits(self.policy, limits),
            job_specs.input_bytes(stdin),
            job_specs.text(code),
        )
        call = Call("run_code", chosen, code=code, language=language, stdin=data, env=env, cwd=cwd)
        return await self._repls.run(call, on_output)

    async def shell(
        self, /, line: str, *, on_output: OnOutput | None = None, **limits: object
    ) -> Result:
        """Run a line in the one persistent shell. Both of its streams come as `stdout`."""
        call = Call("shell", run_limits(self.policy, limits), command=job_specs.text(line, "line"))
        return await self._repls.shell(call, on_output)

    async def run_cell(
        self,
        /,
        code: str,
        *,
        language: str = "python",
        on_output: OnOutput | None = None,
        **limits: object,
    ) -> Result:
        """Run code in the language's persistent interpreter, as a notebook would."""
        language = job_specs.language_named(language)
        if language == "bash":
            return await self.shell(code, on_output=on_output, **limits)
        chosen = run_limits(self.policy, limits)
        call = Call("run_cell", chosen, code=job_specs.text(code), language=language)
        return await self._repls.cell(call, on_output)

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
        unlimited: dict[str, object] = dict.fromkeys(("timeout", "cpu_time", "output"))
        call = Call(
            "spawn", run_limits(self.policy, unlimited | limits), command=command, env=env, cwd=cwd
        )
        size = job_specs.terminal_size(pty) if pty else None
        return await self._repls.spawn(call, size, keeps_all="output" in limits)

    async def changes(self) -> list[Change]:
        """What the sandbox has done to its workspace and has not committed, by path."""
        self._session.require_files()
        return await self._review.use(lambda transaction: transaction.changes())

    async def diff(self, *, ignored: bool = False) -> str:
        """The changes as a patch that `git apply` takes.

        New files that the host's git ignores are in it only if `ignored`.
        """
        self._session.require_files()
        return await self._review.use(lambda transaction: transaction.diff(ignored))

    async def ref_changes(self) -> list[RefChange]:
        """The git branches, tags and stashes that the changes add, move or delete."""
        self._session.require_files()

        def read(transaction: Transaction) -> list[RefChange]:
            from ringfence.workspace import report

            return transaction.inspect(report.ref_changes) or []

        return await self._review.use(read)

    async def commit(self, paths: Iterable[StrPath] | StrPath | None = None) -> list[Change]:
        """Apply the changes, or those at and beneath `paths`, to the host's folder.

        Raises `Conflict`, with nothing applied, if one of those files was edited there meanwhile.
        A file that can't be brought out is named in a `denial` event, or else in a warning.
        """
        return await self._commit(paths)

    async def _commit(
        self, paths: Iterable[StrPath] | StrPath | None, seal: str | None = None
    ) -> list[Change]:
        self._session.require_files()
        reporter = self._session.reporter
        reporter.require_log()
        applied, left_out = await self._review.use(
            lambda changed: (changed.commit(paths, self.cwd, seal), changed.left_out)
        )
        if applied:
            with loop.lock:
                changes = {change.path: change.kind for change in applied}
                root = self._session.connection.blueprint.cwd
                reporter.emit("commit", workspace=root, count=len(applied), changes=changes)
            await reporter.flush()
            self._drop_start_state()  # From here on, a rollback goes back to the folder itself.
        if left_out:
            await self._report_left_out(left_out)
        return applied

    async def _report_left_out(self, left_out: dict[str, str]) -> None:
        session, named = self._session, sorted(left_out.items())
        with loop.lock:
            for path, reason in named[:_MAX_REPORTED]:
                session.deny(Denial("change", path, reason))
            if more := named[_MAX_REPORTED:]:
                session.deny(Denial("change", ".", f"{len(more):,} more paths were left out too"))
        await session.reporter.flush()
        if not session.reporter.has_callback:
            shown = "; ".join(f"{path!r}: {reason}" for path, reason in named[:_MAX_WARNED])
            more_text = f"; and {len(named) - _MAX_WARNED:,} more" * (len(named) > _MAX_WARNED)
            warnings.warn(f"the commit left out {shown}{more_text}", stacklevel=1)

    async def _keep_changes(self) -> tuple[PendingSet | None, dict[str, str]]:
        """Keep the changes as a pending set, and say why any was left out. May close the box."""
        return await self._review.keep_last(self.close)

    async def rollback(self) -> None:
        """Drop every change that is not committed. All processes end, and all else is as new."""
        async with self._rollbacks:
            self._session.require_open()
            await self._review.require_possible()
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
        from ringfence.sandbox.files import snapshots

        snapshots.require_support("snapshot")
        return await snapshots.save(self._session, path, await self._review.origin())

    async def fork(self, /, **fields: object) -> AsyncSandbox:
        """A new sandbox that starts with a copy of this one's workspace."""
        from ringfence.sandbox.files import snapshots

        snapshots.require_support("fork")
        self._session.require_open()
        if self.policy.workspace and self.policy.workspace_mode == "write":
            fields = {"workspace_mode": "overlay"} | fields
        branch = await AsyncSandbox.open(resolve(self._policy, fields), **self._hooks._asdict())
        try:
            await self._copy_to(branch)
        except BaseException:
            await branch.close()
            raise
        return branch

    async def _copy_to(self, branch: AsyncSandbox) -> None:
        from ringfence.sandbox.files import snapshots

        root, connection = self._review.root, self._session.connection
        is_akin = review.is_overlay(self.policy) and branch._review.root == root
        if is_akin:
            # The fork's changes are as old as these, so its conflicts have the same baseline.
            branch._review.adopt(await self._review.baseline())
        folder, with_git = connection.blueprint.git_folder, None
        if is_akin and folder and folder == branch._session.connection.blueprint.git_folder:
            # A copy of the git folder keeps its place relative to the workspace's.
            with_git = snapshots.GitSeed(os.path.relpath(folder, root))
        async with branch._seeding(with_git or snapshots.Seed()) as seed:
            await snapshots.copy(self._session, branch._session, seed)
            if with_git:
                await self._review.use(lambda transaction: transaction.export(with_git.take))
                await with_git.plant_git(branch._session)
            is_copy = connection.blueprint.copies_files or connection.box.has_remote_files
            if is_akin and is_copy and review.is_overlay(branch.policy):
                await branch._review.forget_stale(self._review)

    async def expose(self, port: int, host_port: int | None = None) -> tuple[str, int]:
        """An address on the host's loopback that leads to `port` inside, listening yet or not."""
        return self._session.ports.expose(port, host_port)

    @contextlib.asynccontextmanager
    async def elevate(
        self, /, reason: str, seconds: float | str, **fields: object
    ) -> AsyncIterator[None]:
        """Add `fields` to the policy for the block, or for `seconds` if that ends first.

        Raises `Denied` unless `approve` says yes. All that is started meanwhile ends with it.
        """
        if self._repls is self._elevated:
            raise SandboxError(
                "the sandbox is elevated already; ask for all that is needed at once"
            )
        session = await elevation.begin(self._session, reason, seconds, fields)
        self._elevated = Repls(session)
        try:
            yield
        finally:
            await session.finish()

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
        if self._opened:
            await self._review.close()
            await self._opened.session.finish()
