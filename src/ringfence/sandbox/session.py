"""A box in use: runs are started in it under one policy, until it is closed or expires.

`Session` opens the box, starts and follows runs, and ends everything in order. Each other job
belongs to a part that it holds:

    connection   the channel to the guest           connection.py
    monitor      resource limits                    monitor.py
    lifetime     the `lifetime` limit               monitor.py
    reporter     events and the audit log           reporter.py
    job_specs    the policy's part of a job spec    job_specs.py
    network      the proxy, or refused lookups      egress.py, or `LookupRefuser` here
    approver     questions for `approve`            approver.py
    tool broker  calls to the gate                  tool_broker.py
    file checks  writes to the host's folders       file_checks.py
    ports        exposed ports                      ports.py
    elevation    a second box with more access      elevation.py

A part that a default run doesn't need is imported and made only when the policy or a call asks.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ringfence import loop
from ringfence.errors import PolicyError, SandboxError
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy, RunLimits, format_time
from ringfence.result import Denial, Result, Usage
from ringfence.sandbox import pool
from ringfence.sandbox.connection import Connection
from ringfence.sandbox.job_specs import SpecCompleter, check_callback
from ringfence.sandbox.monitor import Lifetime, Monitor
from ringfence.sandbox.reporter import Reporter, prepare_audit_log
from ringfence.sandbox.run import Run, TextStreams

if TYPE_CHECKING:
    from ringfence.events import Event
    from ringfence.gate import Grant
    from ringfence.plan.spec import ProgramJob
    from ringfence.sandbox.approver import Approve, Approver
    from ringfence.sandbox.egress import Egress
    from ringfence.sandbox.elevation import Elevation
    from ringfence.sandbox.file_checks import FileChecks
    from ringfence.sandbox.file_checks.held import HeldFiles
    from ringfence.sandbox.file_checks.lost_writes import LostWrites
    from ringfence.sandbox.ports import Ports
    from ringfence.sandbox.tool_broker import ToolBroker

MAX_NOTES = 100_000  # reports of refused calls that are turned into denials, in a sandbox's life
_MOST_LOOKUPS = 1000  # that a sandbox with no network gets an answer to

OnOutput: TypeAlias = Callable[[str, str], object]
OnEvent: TypeAlias = Callable[["Event"], object]


class Hooks(NamedTuple):
    """The callbacks and the tool grant that the caller gave the sandbox."""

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


class Session:
    def __init__(
        self,
        policy: Policy,
        connection: Connection,
        hooks: Hooks,
        secrets: dict[str, str],
        *,
        name: str | None,
        opened_at: float,
        is_elevated: bool,
    ) -> None:
        """Hold the loop's lock."""
        self.id = name or os.urandom(8).hex()
        self.policy, self.connection, self.hooks = policy, connection, hooks
        self.single_use, self.is_elevated = name is None, is_elevated
        self.reporter = Reporter(self.id, policy, connection, secrets, hooks.on_event)
        self.monitor = Monitor(connection, policy, self.reporter, is_elevated=is_elevated)
        self.approver = self._make_approver()
        self._tool_broker = self._make_tool_broker()
        self.job_specs = SpecCompleter(
            policy, connection, secrets, has_tools=self._tool_broker is not None
        )
        self.network = self._make_network(secrets)
        self._file_checks = self._make_file_checks()
        self._ports: Ports | None = None
        self.elevation: Elevation | None = None
        self._followed: set[Run] = set()
        self._notes_left = MAX_NOTES
        connection.on_note = self._on_note
        self.lifetime = Lifetime(self.monitor, opened_at, self._expire)

    def _make_approver(self) -> Approver | None:
        if not self.hooks.approve:
            return None
        from ringfence.sandbox.approver import Approver

        return Approver(self.hooks.approve, self.reporter)

    def _make_tool_broker(self) -> ToolBroker | None:
        box, grant = self.connection.box, self.hooks.grant
        if not grant or (box.tools is None and not box.asks_tools):
            return None
        from ringfence.sandbox.tool_broker import ToolBroker

        return ToolBroker(self, grant, box.tools)

    def _make_network(self, secrets: dict[str, str]) -> Egress | LookupRefuser:
        box = self.connection.box
        if not box.proxy and len(box.listeners) <= 1:  # A lone listener is the resolver's.
            return LookupRefuser(self)
        from ringfence.sandbox.egress import Egress

        return Egress(self, secrets)

    def _make_file_checks(self) -> FileChecks | None:
        policy, blueprint = self.policy, self.connection.blueprint
        has_host_paths = policy.workspace or policy.write or policy.read
        has_guarded_paths = blueprint.holds_back or blueprint.watched or blueprint.mounted_over
        if not (has_host_paths or has_guarded_paths or blueprint.written_folders):
            return None
        from ringfence.sandbox.file_checks import FileChecks

        return FileChecks(self)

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
        """Take a box from the pool. With no `name`, the session is for a single run.

        A session that replaces an `earlier` one gets what is left of that one's lifetime. A session
        with a `base` is an elevated one, and shares the files of `base`.
        """
        hooks.check()
        secrets = _secret_values(policy)
        prepare_audit_log(policy)
        try:
            needs = await _needs(policy, hooks, may_elevate=name is not None)
            connection = await pool.acquire(policy, needs, base.connection if base else None)
        except OSError as error:
            raise SandboxError(f"could not start a sandbox: {error}") from None
        opened_at = earlier.lifetime.opened_at if earlier else time.monotonic()
        with loop.lock:
            try:
                session = cls(
                    policy,
                    connection,
                    hooks,
                    secrets,
                    name=name,
                    opened_at=opened_at,
                    is_elevated=base is not None,
                )
            except BaseException:
                pool.release(connection)
                raise
        try:
            if session._file_checks:
                await session._file_checks.start()
        except BaseException:
            session.close()
            raise
        return session

    # State

    @property
    def held(self) -> HeldFiles | None:
        return self._file_checks.held if self._file_checks else None

    @property
    def lost_writes(self) -> LostWrites | None:
        return self._file_checks.lost_writes if self._file_checks else None

    @property
    def ports(self) -> Ports:
        from ringfence.sandbox.ports import Ports

        with loop.lock:
            self._ports = self._ports or Ports(self)
            return self._ports

    @property
    def has_files(self) -> bool:
        """Whether the files can be read, as they can between the box's end and its closing."""
        connection = self.connection
        return not (connection.closed or (connection.problem and connection.box.has_remote_files))

    def require_open(self) -> None:
        if self._file_checks:
            self._file_checks.check_mounts()
        if self.connection.problem:
            raise SandboxError(self.connection.problem)

    def require_files(self) -> None:
        if self._file_checks:
            self._file_checks.check_mounts()
        if not self.has_files:
            raise SandboxError(self.connection.problem)

    def inside(self, path: str) -> str:
        """Translate a host path in the workspace, on a back end that works on a copy of it."""
        return self.job_specs.inside(path)

    def usage(self) -> Usage:
        with loop.lock:
            sample = self.monitor.refresh()
        elevated = self.elevation.usage() if self.elevation else Usage()
        peak_memory = max(self.monitor.peak_memory, elevated.peak_memory)
        return Usage(self.lifetime.age(), sample.cpu_time + elevated.cpu_time, peak_memory)

    # Runs

    def begin(self, spec: ProgramJob, limits: RunLimits, *, streamed: bool) -> Run:
        run = Run(self.monitor, limits, streamed=streamed)
        with loop.lock:
            self.require_open()
            run.start(spec)
        return run

    async def execute(
        self, spec: ProgramJob, limits: RunLimits, stdin: bytes | None, on_output: OnOutput | None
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
        """Wait for the result. If the wait is interrupted in any way, the run is ended."""
        try:
            with loop.lock:
                self._followed.add(run)
            if on_output:
                await _stream(run, on_output)
            await run.condition.until(lambda: run.done)
            await self.network.settle()
            await self.let_die()
            if self._file_checks:
                await self._file_checks.after_run()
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

    def deny(self, denial: Denial) -> None:
        """Report a denial. Nothing says which run caused it, so every current run gets it."""
        denial = self.reporter.masked(denial)
        self.reporter.emit_denial(denial)
        for run in (*self.monitor.runs, *self._followed):
            run.deny(denial)

    def _on_note(self, note: bytes) -> None:
        self._notes_left -= 1
        if self._notes_left > 0 and (denial := self.connection.blueprint.explain(note)):
            self.deny(denial)

    # Ending

    async def let_die(self) -> None:
        """If the box has ended, wait until its processes are gone and can write no more."""
        if (connection := self.connection).problem:
            with loop.lock:
                connection.halt(connection.problem)
            await connection.condition.until(lambda: not connection.dying)

    async def finish(self) -> None:
        """Close, and wait until the box is released and every event is delivered."""
        try:
            await self.let_die()
            if self._file_checks:
                await self._file_checks.before_close()
        finally:
            self.close()
        if self.elevation:
            await self.elevation.session.finish()
        await self.connection.condition.until(lambda: self.connection.released)
        if self._file_checks:
            await self._file_checks.after_release()
        await self.reporter.finish()

    def close(self, reason: str = "cancelled", problem: str = "the sandbox is closed") -> None:
        """End everything in the box. `connection.released` tells when nothing is left of it."""
        with loop.lock:
            if self.elevation:
                self.elevation.session.close(reason, problem)
            self._stop(reason, problem)
            pool.release(self.connection, spent=self.single_use)

    def cut_short(self, reason: str = "cancelled", *, problem: str) -> None:
        """End the box's processes. Files that may hold unreviewed work stay until `close`."""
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
            if self.elevation:
                self.elevation.session.cut_short(reason, problem=problem)
            self._stop(reason, problem)
            self.connection.halt(problem)

    def _stop(self, reason: str, problem: str) -> None:
        self.lifetime.close()
        for part in self._tool_broker, self._file_checks, self.network, self._ports, self.approver:
            if part:
                part.close()
        for run in self.monitor.runs:
            if not run.done:
                run.reason = run.reason or reason
        # A single-use box whose job is over is left to `pool.release`, off the caller's path.
        if self.connection.jobs or not self.single_use:
            self.connection.fail(problem)
            self.monitor.schedule()

    def _expire(self) -> None:
        if self.single_use and self.monitor.runs:
            return self.monitor.runs[0].stop("lifetime")  # Its files may yet be collected.
        lifetime = format_time(self.policy.lifetime or 0)
        problem = f"the sandbox reached its lifetime of {lifetime}; raise `lifetime`"
        self.cut_short("lifetime", problem=problem)


class LookupRefuser:
    """The network of a box with no proxy: each DNS lookup fails at once, and is a denial.

    It has the methods of `Egress`. Make it and close it with the loop's lock held.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._listeners = session.connection.box.listeners
        self._lookups = 0
        for fd in self._listeners:
            loop.watch(fd, self._refuse)

    def close(self) -> None:
        for fd in self._listeners:
            loop.unwatch(fd)
        self._listeners = []

    async def settle(self) -> None:
        """There is nothing to wait for: a lookup is reported before it is answered."""

    async def narrow(self, only: tuple[str, ...], deny: tuple[str, ...]) -> None:
        if self._session.policy.allow_hosts and (deny or only != ("*",)):
            raise PolicyError("this back end can't narrow a sandbox's network")

    def _refuse(self, events: int) -> None:
        from ringfence.network import dns
        from ringfence.policy.hosts import parse_host

        resolver = socket.socket(fileno=self._listeners[0])
        try:
            with contextlib.suppress(OSError):
                packet, sender = resolver.recvfrom(dns.MAX_QUERY + 1, socket.MSG_DONTWAIT)
                if query := dns.parse(packet):
                    if query.kind == dns.A and isinstance(name := parse_host(query.name), str):
                        self._session.deny(Denial.fixed_by("network", name, "allow_hosts", name))
                    reply = dns.answer(query, code=dns.NO_SUCH_NAME)
                    resolver.sendto(reply, socket.MSG_DONTWAIT, sender)
            self._lookups += 1
            if self._lookups >= _MOST_LOOKUPS:
                # Connected to itself, it leaves the kernel to refuse everybody else at once.
                resolver.connect(resolver.getsockname())
                self.close()
        finally:
            resolver.detach()


def _secret_values(policy: Policy) -> dict[str, str]:
    if not policy.secrets:
        return {}
    from ringfence.sandbox import egress

    return egress.secret_values(policy)


async def _needs(policy: Policy, hooks: Hooks, *, may_elevate: bool) -> Needs:
    """What the box must be built with, beyond what the policy says."""
    needs, asks = NO_NEEDS, hooks.approve is not None
    if asks or policy.allow_hosts:
        from ringfence.sandbox import egress

        needs = await egress.needs(policy, asks)
    if asks or hooks.grant:
        needs = needs._replace(tools=hooks.grant is not None, lends=asks and may_elevate)
    return needs


async def _stream(run: Run, on_output: OnOutput) -> None:
    """Pass the run's output to `on_output` as text, until the run ends."""

    async def deliver(stream: str, text: str) -> None:
        if text and inspect.isawaitable(answer := on_output(stream, text)):
            await answer

    streams = TextStreams()
    while chunk := await run.next_chunk():
        await deliver(*streams.decode(*chunk))
    for rest in streams.finish():
        await deliver(*rest)
