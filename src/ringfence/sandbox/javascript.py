"""The caller's side of JavaScript and TypeScript runs and cells, which run on Deno.

Deno's permissions are a second layer of isolation inside the box. languages/deno derives them.
"""

from __future__ import annotations

import dataclasses
import json
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.guest import wire
from ringfence.languages.deno import launch, permissions, refusals
from ringfence.languages.deno.permissions import Paths
from ringfence.paths import within
from ringfence.plan import access, system
from ringfence.policy import Policy, RunLimits
from ringfence.result import Denial, Result
from ringfence.sandbox import job_specs
from ringfence.sandbox.connection import Ending
from ringfence.sandbox.interpreter import MAX_DISPLAYS, Interpreter
from ringfence.sandbox.job_specs import check_callback
from ringfence.sandbox.repl import ReplRequest
from ringfence.sandbox.run import MAX_DENIALS, Run
from ringfence.sandbox.session import OnOutput, Session

if TYPE_CHECKING:
    from ringfence.plan.spec import DenoJob

_LONGEST_CRASH = 1 << 15  # bytes that V8 prints after the reason for a crash
_configs: weakref.WeakKeyDictionary[Session, DenoConfig] = weakref.WeakKeyDictionary()


class DenoConfig:
    """Deno's program and permissions for one sandbox. Making it may block."""

    def __init__(self, session: Session) -> None:
        self.policy = policy = session.policy
        self.program = _program(policy)
        self.paths = _paths(policy, session.inside)
        self._tools = session.connection.box.tools is not None
        self._permissions = permissions.derive(policy, self.paths, asks=bool(session.approver))

    @classmethod
    async def of(cls, session: Session) -> DenoConfig:
        if session not in _configs:
            _configs[session] = await waiting.offload(lambda: cls(session))
        return _configs[session]

    def complete(self, spec: DenoJob) -> None:
        launch.check(self.policy, spec["env"])
        if "programs" in spec:
            spec["programs"].append(self.program)
        launch.complete(spec, self.program, self.policy, self._permissions, tools=self._tools)


def describe(policy: Policy) -> list[str]:
    """The permissions that JavaScript would get, or nothing if it can't run."""
    if policy.image or not system.deno_program():
        return []
    granted = permissions.describe(permissions.derive(policy, _paths(policy, str)))
    return [*granted, "and the sandbox's own workspace, home and temporary folder"]


def _program(policy: Policy) -> str:
    if policy.image:
        raise Unavailable(
            "image: JavaScript and TypeScript run on this host's Deno, which is not in an image; "
            'remove `image`, or start the image\'s own runtime, as in run(["node", "-e", code])'
        )
    if not (program := system.deno_program()):
        raise Unavailable(
            f"language: JavaScript and TypeScript need Deno; run: {install_command('deno')}"
        )
    return program


def _paths(policy: Policy, inside: Callable[[str], str]) -> Paths:
    """Deno compares names and follows no links, so each path is listed under all its names."""
    found = access.resolve_access(policy)
    written = [*policy.read, *policy.write, *filter(None, [policy.workspace])]
    aliases = {path: real for path in written if (real := os.path.realpath(path)) != path}

    def names(paths: list[str]) -> list[str]:
        others = (
            alias + path.removeprefix(real)
            for path in paths
            for alias, real in aliases.items()
            if within(path, real)
        )
        return [*map(inside, paths), *others]

    return Paths(
        read=names([path for path, mode in found.grants if mode == "read"]),
        write=names([path for path, mode in found.grants if mode != "read"]),
        hidden=names([*found.hidden, *found.withheld]),
        protected=names(found.protected),
    )


class DenoListener:
    """Reads Deno's notes and stderr in one run, for its refusals and for a full heap."""

    def __init__(self, session: Session, config: DenoConfig, run: Run) -> None:
        self._session, self._config, self._run = session, config, run
        self._notes_left = MAX_DENIALS
        self._stderr = b""

    def note(self, line: bytes) -> None:
        if line.startswith(b"! ") and self._notes_left:
            self._notes_left -= 1
            self._deny(refusals.from_note(line[2:], self._config.policy, self._config.paths))

    def output(self, kind: int, data: bytes) -> None:
        if kind == wire.STDERR:
            self._stderr = (self._stderr + data[-_LONGEST_CRASH:])[-_LONGEST_CRASH:]

    def ended(self, ending: Ending | None) -> None:
        if not (ending and ending.status):
            return
        config, run = self._config, self._run
        if ending.status & 0x7F and any(words in self._stderr for words in launch.OUT_OF_MEMORY):
            run.reason = run.reason or "memory"
        elif not run.denials:
            folder = self._session.connection.cwd
            self._deny(refusals.from_stderr(self._stderr, folder, config.policy, config.paths))

    def _deny(self, denial: Denial | None) -> None:
        reporter = self._session.reporter
        if denial and (denial := reporter.masked(denial)) not in self._run.denials:
            reporter.emit_denial(denial)
            self._run.deny(denial)


class ScriptRun(Run):
    def __init__(
        self, session: Session, config: DenoConfig, limits: RunLimits, *, streamed: bool
    ) -> None:
        super().__init__(session.monitor, limits, streamed=streamed)
        self._listener = DenoListener(session, config, self)
        self._note = b""

    def output(self, kind: int, data: bytes) -> None:
        if kind != wire.SIDE:
            self._listener.output(kind, data)
            return super().output(kind, data)
        self.job.consumed(len(data))
        *lines, rest = (self._note + data).split(b"\n", MAX_DENIALS)
        self._note = rest[: refusals.MAX_NOTE]
        for line in lines:
            self._listener.note(line)

    def ended(self, ending: Ending | None, problem: str) -> None:
        self._listener.ended(ending)
        super().ended(ending, problem)


async def execute(
    session: Session,
    spec: DenoJob,
    limits: RunLimits,
    stdin: bytes | None,
    on_output: OnOutput | None,
) -> Result:
    check_callback("on_output", on_output)
    config = await DenoConfig.of(session)
    config.complete(spec)
    spec["notes"], spec["no_input"], spec["hurried"] = True, stdin is None, False
    run = ScriptRun(session, config, limits, streamed=on_output is not None)
    with loop.lock:
        session.require_open()
        run.start(spec)
        if stdin is not None:
            run.job.write(stdin)
            run.job.write(None)
    return _with_deno_enforced(await session.follow(run, on_output))


class ScriptInterpreter(Interpreter):
    """One Deno process, for the cells of both JavaScript and TypeScript."""

    _config: DenoConfig
    _listener: DenoListener | None = None

    def spec(self) -> DenoJob:
        spec = job_specs.for_deno(launch.source("kernel.js"), "javascript")
        self.session.job_specs.complete(spec, *self.options)
        self._config.complete(spec)
        spec["no_input"] = True
        return spec

    async def run_in(
        self,
        language: str,
        code: str,
        limits: RunLimits,
        on_output: OnOutput | None,
        env: dict[str, str],
    ) -> Result:
        self._config = await DenoConfig.of(self.session)
        cell = {"code": code, "typed": language == "typescript", "seconds": limits.timeout}

        def encode_request(number: int, most: int) -> bytes:
            sizes = {"number": number, "most": most, "room": MAX_DISPLAYS}
            return json.dumps(cell | sizes | {"env": env}).encode() + b"\n"

        return _with_deno_enforced(await self.exchange(encode_request, limits, on_output))

    def on_request(self, request: ReplRequest) -> None:
        self._listener = DenoListener(self.session, self._config, request)

    def on_other_line(self, line: bytes) -> None:
        if self.request and self._listener:
            self._listener.note(line)

    def output(self, kind: int, data: bytes) -> None:
        if self.request and self._listener:
            self._listener.output(kind, data)
        super().output(kind, data)

    def ended(self, ending: Ending | None, problem: str) -> None:
        if self.request and self._listener:
            self._listener.ended(ending)
        super().ended(ending, problem)


def _with_deno_enforced(result: Result) -> Result:
    return dataclasses.replace(result, enforced=result.enforced | {"language": "deno"})
