"""A box in use: it starts runs under one policy, until it is closed or its lifetime ends."""

from __future__ import annotations

import inspect
import itertools
import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ringfence.errors import PolicyError, SandboxError
from ringfence.events import Event
from ringfence.platform import portable
from ringfence.policy import Policy, RunLimits, format_time
from ringfence.result import Denial, Result, Usage
from ringfence.sandbox import egress, job_specs, overlap, pool, reporter
from ringfence.sandbox.approver import Approve, Approver
from ringfence.sandbox.connection import Connection
from ringfence.sandbox.files.tripwire import Tripwire, replaced
from ringfence.sandbox.job_specs import JobSpec, StrPath
from ringfence.sandbox.monitor import WARNING_SHARE, Monitor
from ringfence.sandbox.reporter import Reporter
from ringfence.sandbox.run import Run, TextStreams
from ringfence.sandbox.runtime import loop, waiting

if TYPE_CHECKING:
    from ringfence.audit import Recorder
    from ringfence.gate import Grant
    from ringfence.sandbox.exposure import Exposure

MAX_NOTES = 100_000  # for `explain`, in a sandbox's life
_MOUNT_CHECK = 0.05  # seconds

OnOutput: TypeAlias = Callable[[str, str], object]
OnEvent: TypeAlias = Callable[[Event], object]


class Hooks(NamedTuple):
    """The caller's own part in a sandbox."""

    on_event: OnEvent | None = None
    approve: Approve | None = None
    grant: Grant | None = None

    def check(self) -> None:
        check_callback("on_event", self.on_event)
        check_callback("approve", self.approve)
        if self.grant is not None:
            from ringfence.gate import Grant

            if not isinstance(self.grant, Grant):
                raise PolicyError("grant: pass what gate.grant(...) returned, and not its token")


def check_callback(name: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise PolicyError(f"{name}: it must be a function, not {type(callback).__name__}")


class Session:
    def __init__(
        self,
        name: str,
        policy: Policy,
        connection: Connection,
        hooks: Hooks,
        secrets: dict[str, str],
        opened_at: float,
    ) -> None:
        """Hold the loop's lock."""
        self.id = name
        self.policy = policy
        self.connection = connection
        self.recordings: list[waiting.Task[Result]] = []
        self._used_beside = Usage()
        self.beside: Session | None = None
        """The elevated session on its files, which ends no later than it does."""
        self._hooks = hooks
        redactor, recorder = (
            reporter.redactor_for(policy, secrets),
            _recorder(name, policy, connection, secrets),
        )
        self.reporter = Reporter(hooks.on_event, redactor, recorder, connection.fail)
        self.approver = Approver(hooks.approve, self.reporter) if hooks.approve else None
        self._egress = egress.Egress(self, secrets)
        self.shadowed: set[str] = set()  # builtins whose names restricted cells have taken
        self._tool_broker = None
        if hooks.grant and (connection.box.tools is not None or connection.box.asks_tools):
            from ringfence.sandbox.tool_broker import ToolBroker

            self._tool_broker = ToolBroker(self, hooks.grant, connection.box.tools)
        self._exposures: dict[int, Exposure] = {}
        self._followed: set[Run] = set()
        self._notes_left = MAX_NOTES
        connection.on_note = self._on_note
        self.monitor = Monitor(connection, policy, self.reporter)
        self._opened_at, self._closed_at = opened_at, 0.0
        self._scripts = itertools.count(1)
        self.single_use = self.is_elevated = False
        self._tripwire = self.held = None
        if connection.blueprint.holds_back:
            from ringfence.sandbox.files.held import HeldFiles

            self.held = HeldFiles(connection, policy.disk)
        elif connection.blueprint.watched:
            self._tripwire = Tripwire(connection.blueprint)
        self.lost_writes = None
        if policy.workspace or policy.write or policy.read:
            from ringfence.sandbox.files.lost_writes import LostWrites

            self.lost_writes = LostWrites(connection, policy)
        self._timers: list[loop.Timer] = []
        self._preparations, self._paused_at = 0, 0.0
        self._count_down()
        self._check_mounts(again=True)

    def _check_mounts(self, *, again: bool = False) -> None:
        """End the sandbox if a protection has lapsed, on a back end that can't keep it up."""
        if self.connection.problem or not (files := self.connection.blueprint.mounted_over):
            return
        if path := replaced(files):
            self._cut_short(
                problem=f"{path!r} was replaced on the host, after which "
                f"{self.connection.blueprint.backend} can't hide or protect it, so the sandbox was "
                "ended; open another, or use the native or landlock back end"
            )
        elif again:
            loop.later(_MOUNT_CHECK, lambda: self._check_mounts(again=True), lax=True)

    def _count_down(self) -> None:
        if lifetime := self.policy.lifetime:
            spent = time.monotonic() - self._opened_at
            early = WARNING_SHARE * lifetime
            self._timers = [
                loop.later(
                    early - spent, lambda: self.monitor.warn("lifetime", early, lifetime, set())
                ),
                loop.later(lifetime - spent, self._expire),
            ]

    @classmethod
    async def open(
        cls,
        policy: Policy,
        hooks: Hooks,
        *,
        name: str | None = None,
        earlier: Session | None = None,
        base: Session | None = None,
    ) -> Session:
        """With no `name`, it is for one run.

        One that follows an `earlier` one gets what is left of its lifetime. One that has a `base`
        shares that one's files.
        """
        hooks.check()
        secrets = egress.secret_values(policy)
        if policy.audit:
            portable.refuse_on_windows("audit", "remove it and record what `on_event` gets")
            from ringfence.audit import Recorder

            Recorder(policy.audit).ready()  # It has to exist before the wall, to be hidden.
        asks = hooks.approve is not None
        try:
            needs = await egress.needs(policy, asks)
            if asks or hooks.grant:
                lends = asks and name is not None
                needs = needs._replace(tools=hooks.grant is not None, lends=lends)
            connection = await pool.acquire(policy, needs, base.connection if base else None)
        except OSError as error:
            raise SandboxError(f"could not start a sandbox: {error}") from None
        opened_at = earlier._opened_at if earlier else time.monotonic()
        with loop.lock:
            try:
                session = cls(
                    name or os.urandom(8).hex(), policy, connection, hooks, secrets, opened_at
                )
            except BaseException:
                pool.release(connection)
                raise
            session.single_use = name is None
            session.is_elevated = session.monitor.is_elevated = base is not None
            try:
                overlap.claim(session, session.id, connection.blueprint.written_folders)
            except BaseException:  # Warnings may be errors.
                session.close()
                raise
        try:
            if session.held:
                await session.held.inherit()
        except BaseException:
            session.close()
            raise
        return session

    async def open_beside(self, policy: Policy) -> Session:
        session = await Session.open(policy, self._hooks, name=self.id, base=self)
        with loop.lock:
            if self.connection.problem or (self.beside and not self.beside.connection.problem):
                session.close()
                raise SandboxError(self.connection.problem or "the sandbox is elevated already")
            self._used_beside = self._usage_beside()
            self.beside = session
        return session

    async def prepare(self, work: Callable[[], None]) -> None:
        """Do a back end's one-time work, which takes nothing from the lifetime."""
        with loop.lock:
            if not self._preparations:
                self._paused_at = time.monotonic()
                for timer in self._timers:
                    timer.cancel()
            self._preparations += 1
        try:
            await waiting.offload(work)
        finally:
            with loop.lock:
                self._preparations -= 1
                if not (self._preparations or self._closed_at):
                    self._opened_at += time.monotonic() - self._paused_at
                    self._count_down()

    async def finish(self) -> None:
        """Close it, and wait until nothing is left of it and all has been told."""
        try:
            await self.let_die()
            self._warn(await self._report_lost_writes())  # by programs in the background
            if self.held and not self.connection.released:
                self._warn(self._report(await self.held.settle(last=True)))
        finally:
            self.close()
        if self.beside:
            await self.beside.finish()
        await self.connection.condition.until(lambda: self.connection.released)
        await self._look_for_planted_files()
        for recording in self.recordings:
            await recording.condition.until(lambda: recording.done)  # noqa: B023
        await self.reporter.flush()

    @property
    def importable(self) -> tuple[str, ...]:
        return (*(self.policy.allow_imports or ()), *["ringfence_tools"] * bool(self._tool_broker))

    def deny(self, denial: Denial) -> None:
        """Tell of a refusal. Nothing says whose it was, so each run that is going on gets it."""
        if redactor := self.reporter.redactor:
            denial = reporter.mask_denial(denial, redactor)
        self.reporter.emit("denial", **denial.to_dict(), allow=denial.allow)
        for run in (*self.monitor.runs, *self._followed):
            run.deny(denial)

    def _on_note(self, note: bytes) -> None:
        self._notes_left -= 1
        if self._notes_left > 0 and (denial := self.connection.blueprint.explain(note)):
            self.deny(denial)

    def expose(self, port: int, host_port: int | None) -> tuple[str, int]:
        from ringfence.sandbox.exposure import Exposure, check_port

        self.connection.blueprint.vet({"kind": "dial"})
        check_port("port", port)
        with loop.lock:
            self.require_open()
            for known in self._exposures.values():
                if known.port == port and host_port in (None, known.address[1]):
                    return known.address
            exposure = Exposure(
                self.connection, port, host_port and check_port("host_port", host_port)
            )
            self._exposures[exposure.address[1]] = exposure
            return exposure.address

    def inside(self, path: str) -> str:
        """The caller's name for a path in the workspace leads to the copy, where there is one."""
        connection, path = self.connection, portable.slashed(path)
        if connection.blueprint.copies_files and self.policy.workspace:
            for top in map(portable.slashed, (connection.blueprint.cwd, self.policy.workspace)):
                if f"{path}/".startswith(f"{top}/") and ".." not in path.split("/"):
                    return connection.cwd + path.removeprefix(top)
        return path

    def require_open(self) -> None:
        self._check_mounts()
        if self.connection.problem:
            raise SandboxError(self.connection.problem)

    @property
    def has_files(self) -> bool:
        """Whether its files can be read, as they can between its end and its closing."""
        connection = self.connection
        return not (connection.closed or (connection.problem and connection.box.has_remote_files))

    def require_files(self) -> None:
        self._check_mounts()
        if not self.has_files:
            raise SandboxError(self.connection.problem)

    async def let_die(self) -> None:
        """If it has ended, wait for its last writes."""
        if (connection := self.connection).problem:
            with loop.lock:
                connection.halt(connection.problem)
            await connection.condition.until(lambda: not connection.dying)

    def complete(
        self, spec: JobSpec, env: Mapping[str, str] | None = None, cwd: StrPath | None = None
    ) -> JobSpec:
        spec["env"] = job_specs.variables(self.policy, env) | self._egress.placeholders
        if cwd is not None:
            spec["cwd"] = self.inside(job_specs.word("cwd", cwd))
        if "name" in spec and (number := next(self._scripts)) > 1:
            spec["name"] = spec["name"].replace(".", f"{number}.")
        if spec["kind"] == "python":
            spec["argv"] = [self.connection.blueprint.python]
            if self.policy.restricted:
                from ringfence.rules import restricted

                # A restricted script has its runtime in it. The other order is the interpreter's.
                if not spec.pop("restricted", False):
                    spec["prelude"] = restricted.prelude(self.importable)
            elif self.policy.allow_imports is not None:
                from ringfence.rules import IMPORT_GUARD

                spec["prelude"] = f"{IMPORT_GUARD}\ninstall({self.importable!r})"
        if self.policy.allow_commands is not None:
            # The policy's PATH, since a call's own could make a listed name mean anything.
            spec["programs"] = list(self.policy.allow_commands)
            spec["search"] = job_specs.variables(self.policy).get("PATH", "")
        return spec

    def begin(self, spec: JobSpec, limits: RunLimits, *, streamed: bool) -> Run:
        run = Run(self.monitor, limits, streamed=streamed)
        with loop.lock:
            self.require_open()
            run.start(spec)
        return run

    async def execute(
        self, spec: JobSpec, limits: RunLimits, stdin: bytes | None, on_output: OnOutput | None
    ) -> Result:
        check_callback("on_output", on_output)
        spec["no_input"] = stdin is None
        with loop.lock:
            run = self.begin(spec, limits, streamed=on_output is not None)
            if stdin is not None:
                run.job.write(stdin)
                run.job.write(None)
        return await self.follow(run, on_output)

    async def follow(self, run: Run, on_output: OnOutput | None) -> Result:
        """Wait for the result. If that is interrupted in any way, the run is ended."""
        try:
            with loop.lock:
                self._followed.add(run)
            if on_output:
                text = TextStreams()
                while chunk := await run.next_chunk():
                    await _call(on_output, *text.decode(*chunk))
                for rest in text.finish():
                    await _call(on_output, *rest)
            await run.condition.until(lambda: run.done)
            await self._egress.settle()
            await self.let_die()
            if self._tripwire:
                self._report(self._tripwire.after_run())
            if self.held:
                self._report(await self.held.settle(last=self.single_use))
            await self._report_lost_writes()
            result = await run.result()
        except GeneratorExit:
            raise
        except BaseException:
            await run.abandon()
            raise
        finally:
            with loop.lock:
                self._followed.discard(run)
        await self.reporter.flush()
        return result

    async def _look_for_planted_files(self) -> None:
        tripwire, self._tripwire = self._tripwire, None
        if tripwire and self.connection.has_run:
            self._warn(self._report(await waiting.offload(tripwire.on_close)))

    def _warn(self, denials: list[Denial]) -> None:
        """No result has those that are found as the sandbox closes."""
        for found in () if self.reporter.has_callback else denials:
            warnings.warn(f"{found.target!r} is new or changed; {found.fix}", stacklevel=1)

    async def _report_lost_writes(self) -> list[Denial]:
        if self.lost_writes and self.connection.has_run:
            return self._report(await self.lost_writes.after_run())
        return []

    def _report(self, denials: list[Denial]) -> list[Denial]:
        with loop.lock:
            for denial in denials:
                self.deny(denial)
        return denials

    def usage(self) -> Usage:
        with loop.lock:
            sample = self.monitor.refresh()
        age = (self._closed_at or time.monotonic()) - self._opened_at
        more = self._usage_beside()
        return Usage(
            age, sample.cpu_time + more.cpu_time, max(self.monitor.peak_memory, more.peak_memory)
        )

    def _usage_beside(self) -> Usage:
        earlier, last = self._used_beside, self.beside.usage() if self.beside else Usage()
        return Usage(
            0.0, earlier.cpu_time + last.cpu_time, max(earlier.peak_memory, last.peak_memory)
        )

    def close(self, reason: str = "cancelled", problem: str = "the sandbox is closed") -> None:
        """End everything in the box. `connection.released` tells when nothing is left of it."""
        with loop.lock:
            if self.beside:
                self.beside.close(reason, problem)
            self._stop(reason, problem)
            pool.release(self.connection, spent=self.single_use)

    def _cut_short(self, reason: str = "cancelled", *, problem: str) -> None:
        """End it unasked. Files that may hold unreviewed work stay until its owner closes it."""
        policy = self.policy
        if self.is_elevated:
            may_hold_work = bool(self.held and self.held.is_used())
        else:
            may_hold_work = bool(
                policy.write or (policy.workspace and policy.workspace_mode != "read")
            )
        if self.single_use or self.connection.box.has_remote_files or not may_hold_work:
            return self.close(reason, problem)
        with loop.lock:
            if self.beside:
                self.beside._cut_short(reason, problem=problem)
            self._stop(reason, problem)
            self.connection.halt(problem)

    def _stop(self, reason: str, problem: str) -> None:
        self._closed_at = self._closed_at or time.monotonic()
        for timer in self._timers:
            timer.cancel()
        if self._tool_broker:
            self._tool_broker.close()
        overlap.release(self)
        self._egress.close()
        while self._exposures:
            self._exposures.popitem()[1].close()
        if self.approver:
            self.approver.close()
        for run in self.monitor.runs:
            if not run.done:
                run.reason = run.reason or reason
        if self.connection.jobs or not self.single_use:
            self.connection.fail(problem)
            self.monitor.schedule()

    def _expire(self) -> None:
        if self.single_use and self.monitor.runs:
            return self.monitor.runs[0].stop("lifetime")  # Its files may yet be collected.
        lifetime = format_time(self.policy.lifetime or 0)
        problem = f"the sandbox reached its lifetime of {lifetime}; raise `lifetime`"
        self._cut_short("lifetime", problem=problem)


def _recorder(
    name: str, policy: Policy, connection: Connection, secrets: dict[str, str]
) -> Recorder | None:
    if not policy.audit:
        return None
    from ringfence.audit import Recorder

    backend = connection.blueprint.backend
    return Recorder(policy.audit, sandbox=name, policy=policy, backend=backend, secrets=secrets)


async def _call(on_output: OnOutput, stream: str, text: str) -> None:
    if text and inspect.isawaitable(answer := on_output(stream, text)):
        await answer
