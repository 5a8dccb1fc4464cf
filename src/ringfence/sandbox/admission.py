"""Admission of a call: the policy's rules and the approver before it, and its audit records.

This runs in the caller's process, for every kind of run, before the guest gets the job spec.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Awaitable, Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ringfence import imports, loop, waiting
from ringfence.errors import Denied, RingfenceError
from ringfence.platform import portable
from ringfence.policy import Policy, RunLimits
from ringfence.result import Denial, Result
from ringfence.sandbox import job_specs, pool, reporter
from ringfence.sandbox.job_specs import Command, StrPath

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob
    from ringfence.sandbox.run import Run
    from ringfence.sandbox.session import OnOutput, Session

_recordings: weakref.WeakSet[waiting.Task[Result]] = weakref.WeakSet()


class Call:
    """One call of `run`, `run_code`, `shell`, `run_cell` or `spawn`, as it was asked for."""

    def __init__(
        self,
        how: str,
        limits: RunLimits,
        *,
        command: Command | None = None,
        code: str | None = None,
        language: str = "python",
        stdin: bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
    ) -> None:
        self.spec: ProgramJob
        if code is None:
            self.spec = job_specs.for_command(command)
            what: dict[str, Any] = {"command": list(self.spec.get("argv", ())) or command}
        else:
            self.spec = job_specs.for_code(code, language)
            what = {"code": code, "language": job_specs.language_named(language)}
        self.limits, self.stdin, self.approved = limits, stdin, False
        self.env, self.cwd = env, cwd
        self._as_written: dict[str, str] = {}  # for the audit log, if `restricted` rewrote the code
        self.details = {"how": how, **what, "limits": limits, "stdin": stdin, "env": env}
        self.details |= {"cwd": cwd and job_specs.word("cwd", cwd), "files": (), "snapshot": None}

    async def admit(self, session: Session, functions: set[str] | None = None) -> None:
        """Raise unless the call may run. `functions` are those that the persistent shell has."""
        session.require_open()
        policy = session.policy
        imports.guard(map(str, filter(None, (policy.workspace, *policy.write))))
        session.reporter.require_log()
        self.details["fresh"] = not (session.is_elevated or session.connection.has_run)
        self.details["elevated"] = session.is_elevated
        if preparation := session.connection.blueprint.vet(self.spec):
            await session.lifetime.pause_for(preparation)
        if (
            policy.allow_commands is None
            and policy.allow_imports is None
            and not policy.deny_patterns
            and not policy.restricted
        ):
            return
        if not (denial := await waiting.offload(lambda: self._judge(session, functions))):
            return
        if denial.kind == "command" and session.approver:
            shown = self.details.get("command") or self.details["code"]
            details = {
                "refused": f"{denial.target}; {denial.fix}",
                "language": self.details.get("language"),
                "env": self.env,
                "cwd": self.cwd,
                "stdin": self.stdin and self.stdin.decode(errors="backslashreplace"),
                "files": self.details["files"],
            }
            details = {name: value for name, value in details.items() if value}
            from ringfence.events import Request

            request = Request("command", job_specs.spelt_out(shown), details)
            self.approved = await session.approver.answer(request)
            self.details["approved"] = self.approved
        if not self.approved:
            with loop.lock:
                session.reporter.emit_denial(denial, env=self.env)
            await session.reporter.flush()
            raise Denied(f"{denial.kind} refused: {denial.target}; {denial.fix}")

    def _judge(self, session: Session, functions: set[str] | None) -> Denial | None:
        import shlex

        from ringfence import rules

        details, policy = self.details, session.policy
        if policy.restricted:
            if details.get("language") == "python":
                return self._restrict(session)
            if denial := self._bypass(policy):
                return denial
        if details.get("language") == "python":
            if policy.allow_imports is not None:
                policy = policy.replace(allow_imports=session.job_specs.importable)
            return rules.judge_imports(details["code"], policy)
        if (language := details.get("language")) in job_specs.ON_DENO:
            if policy.allow_imports is not None:
                return Denial("import", language, "allow_imports can check only Python; lift it")
            # As with Python, `allow_commands` is for what the code starts.
            return rules.judge_command(["deno"], policy.replace(allow_commands=None))
        line = details["code"] if "code" in details else details["command"]
        # A call's variables can start or redirect programs just as a line's own can.
        settings = " ".join(
            f"{shlex.quote(name)}=" for name in job_specs.variables(Policy(), self.env)
        )
        denial = rules.judge_command(settings, policy) if settings else None
        return denial or rules.judge_command(line, policy, functions=functions)

    def _restrict(self, session: Session) -> Denial | None:
        """Replace the code by its restricted form, or return the reason why it has none."""
        from ringfence.rules.restricted import restrict

        code = self.details["code"]
        earlier = session.job_specs.shadowed if self.details["how"] == "run_cell" else None
        program = restrict(code, session.job_specs.importable, earlier)
        if isinstance(program, Denial):
            return program
        self._as_written["code"], self.details["code"] = code, program
        assert self.spec["kind"] == "python"
        self.spec["source"], self.spec["restricted"] = program.encode(), True
        return None

    def _bypass(self, policy: Policy) -> Denial | None:
        """Deny a call that isn't Python, if it would get round `restricted`."""
        if (language := self.details.get("language", "bash")) != "bash":
            return Denial("code", language, "restricted can check only Python; turn it off")
        if policy.allow_commands is None:
            shown = job_specs.spelt_out(self.details.get("command") or self.details.get("code", ""))
            fix = "restricted can check only Python code; list the programs in allow_commands"
            return Denial("command", shown[:100], fix)
        return None

    def completed(self, session: Session) -> ProgramJob:
        session.job_specs.complete(self.spec, self.env, self.cwd)
        if self.approved:
            self.spec.pop("programs", None)
        return self.spec

    def prepend(self, lines: bytes) -> None:
        """Put `lines` before a shell command, unseen by the rules and the audit log."""
        assert self.spec["kind"] == "shell"
        self.spec["source"] = lines + self.spec["source"]

    async def execute(self, session: Session, on_output: OnOutput | None) -> Result:
        """Run the admitted call in a new process."""
        spec = self.completed(session)
        if spec["kind"] == "deno":
            from ringfence.sandbox import javascript

            running = javascript.execute(session, spec, self.limits, self.stdin, on_output)
            return await self.recorded(session, running)
        return await self.recorded(
            session, session.execute(spec, self.limits, self.stdin, on_output)
        )

    async def recorded(self, session: Session, running: Coroutine[Any, Any, Result]) -> Result:
        """Record the start, await `running`, and record the end."""
        with contextlib.closing(running):
            self._record_start(session)
            return await self._record_end(session, running)

    @contextlib.contextmanager
    def starting(self, session: Session) -> Iterator[None]:
        """Record the start of a program that the block spawns, and its end if the block fails."""
        self._record_start(session)
        with self._recording_failure(session):
            yield

    def _record_start(self, session: Session) -> None:
        """If the caller is killed, this start record is all that the log will have."""
        if recorder := session.reporter.recorder:
            self.details["start"] = recorder.start(self.details | self._as_written)

    async def _record_end(self, session: Session, running: Awaitable[Result]) -> Result:
        with self._recording_failure(session):
            result = await running
        self._record(session, result)
        return result

    @contextlib.contextmanager
    def _recording_failure(self, session: Session) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            with contextlib.suppress(RingfenceError):  # The first failure is the one to raise.
                self._record(session, None, str(error) or "the caller was interrupted")
            raise

    def record_when_done(self, session: Session, run: Run) -> None:
        """Record the end of a spawned program, even if nobody waits for it."""
        if session.reporter.recorder or reporter.logger():
            task = waiting.start(self._record_end(session, run.result()))
            _recordings.add(task)
            session.reporter.add_recording(task)

    def _record(self, session: Session, result: Result | None, problem: str = "") -> None:
        if recorder := session.reporter.recorder:
            recorder.run(self.details | self._as_written, result, problem)
        if log := reporter.logger():
            log.info(
                "%s in %s: %r",
                self.details["how"],
                session.id,
                result.message if result else problem,
            )


@atexit.register
def _record_the_rest() -> None:
    """At exit, record the end of each spawned program whose sandbox was never closed."""
    if unfinished := [task for task in _recordings if not task.done]:
        pool.end_all()
        for task in unfinished:
            waiting.block(waiting.first([task]))


portable.after_fork(_recordings.clear)
