"""Routes a sandbox's calls: to a new process, or to the session's shell or interpreters."""

from __future__ import annotations

import dataclasses
import os
import shlex
from typing import TYPE_CHECKING

from ringfence import loop
from ringfence.errors import PolicyError
from ringfence.policy import RunLimits
from ringfence.policy.kinds import quote
from ringfence.result import Result
from ringfence.sandbox.admission import Call
from ringfence.sandbox.interpreter import Interpreter
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.repl import StartOptions
from ringfence.sandbox.run import Capture
from ringfence.sandbox.session import OnOutput, Session
from ringfence.sandbox.shell import Shell

if TYPE_CHECKING:
    from ringfence.sandbox.javascript import ScriptInterpreter

SPAWN_KEEPS = 4 << 20  # bytes of unlimited output that a Result keeps, from its start and end
_SHELL_STATE = r"""(printf '%s\0' "$PWD"; declare -p; declare -f)"""
_STATE_LIMITS = RunLimits(10, None, 1 << 20, "kill")


class Repls:
    def __init__(self, session: Session, options: StartOptions = StartOptions()) -> None:  # noqa: B008
        self.session, self._options = session, options
        self._shell = Shell(session, options)
        self._interpreter = Interpreter(session, options)
        self._deno: ScriptInterpreter | None = None
        self._functions: set[str] = set()

    async def run(self, call: Call, on_output: OnOutput | None) -> Result:
        await call.admit(self.session)
        return await call.execute(self.session, on_output)

    async def shell(self, call: Call, on_output: OnOutput | None) -> Result:
        session, line = self.session, call.details["command"]
        if self._shell.job is None:
            self._functions.clear()
        await call.admit(session, self._functions)
        if call.approved and session.policy.allow_commands is not None:
            return await self._run_beside_shell(call, on_output)
        if env := self._variables(call):
            line = _with_variables(line, env)
        return await call.recorded(session, self._shell.run(line, call.limits, on_output))

    async def _run_beside_shell(self, call: Call, on_output: OnOutput | None) -> Result:
        """Run an approved line in a new process: Landlock holds the shell to `allow_commands`."""
        state = await self._shell.run(_SHELL_STATE, _STATE_LIMITS, None)
        folder, _, definitions = state.stdout_bytes.partition(b"\0")
        restore = shlex.quote(os.fsdecode(definitions.replace(b"\0", b"")))
        call.cwd = os.fsdecode(folder) or None
        call.prepend(b"eval %s 2>/dev/null; exec 2>&1\n" % os.fsencode(restore))
        result = await call.execute(self.session, on_output)
        note = " It ran in a copy of the shell, so changes to the folder and variables are lost."
        return dataclasses.replace(result, message=result.message + note)

    async def cell(self, call: Call, on_output: OnOutput | None) -> Result:
        await call.admit(self.session)
        code, language = call.details["code"], call.details["language"]
        env = self._variables(call)
        if language == "python":
            running = self._interpreter.run(code, call.limits, on_output, env)
        else:
            running = self._script_interpreter().run_in(language, code, call.limits, on_output, env)
        return await call.recorded(self.session, running)

    def _script_interpreter(self) -> ScriptInterpreter:
        from ringfence.sandbox.javascript import ScriptInterpreter

        self._deno = self._deno or ScriptInterpreter(self.session, self._options)
        return self._deno

    def _variables(self, call: Call) -> dict[str, str]:
        """The call's variables that the REPL process didn't start with. They last one call."""
        initial = self._options.env or {}
        return {name: text for name, text in (call.env or {}).items() if initial.get(name) != text}

    async def spawn(
        self, call: Call, size: tuple[int, int] | None, keeps_all: bool
    ) -> AsyncProcess:
        session = self.session
        if size:
            call.spec["terminal"] = size
        await call.admit(session)
        spec = call.completed(session)
        if size:
            call.details["pty"] = True
            spec["env"].setdefault("TERM", "xterm-256color")
        with call.starting(session), loop.lock:
            run = session.begin(spec, call.limits, streamed=True)
            run.in_background, run.paced = True, False
            if not keeps_all:
                run.capture = Capture(SPAWN_KEEPS, keep_tail=True)
            call.record_when_done(session, run)
        return AsyncProcess(session, run, size is not None)


def _with_variables(line: str, env: dict[str, str]) -> str:
    for name in env:
        if not (name.isascii() and name.isidentifier()):
            raise PolicyError(f"env: bash can't set {quote(name)}; use letters, digits and _")
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
    return f"{settings} eval -- {shlex.quote(line)}"
