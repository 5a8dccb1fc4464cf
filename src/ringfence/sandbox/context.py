"""An extra interpreter or shell in a sandbox, with its own state, folder and variables.

The server's code contexts are made of these.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ringfence.policy import Policy, RunLimits
from ringfence.result import Result
from ringfence.sandbox.admission import Call
from ringfence.sandbox.repl import ReplProcess, StartOptions
from ringfence.sandbox.repls import Repls
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.sandbox.session import OnOutput


class Context(Repls):
    """The REPL process starts with the first call, and ends at a rollback."""

    def __init__(self, box: AsyncSandbox, language: str, env: Mapping[str, str], cwd: str) -> None:
        super().__init__(box._session, StartOptions(dict(env), cwd))
        self._language = language
        self._interpreter.extracts = True
        if language in ("javascript", "typescript"):
            self._script_interpreter()  # At once, so that a call in flight can't outlast `close`.

    async def execute(
        self,
        code: str,
        limits: RunLimits,
        env: Mapping[str, str],
        on_output: OnOutput,
        commands: Iterable[str] = (),
    ) -> Result:
        """`commands` are shell lines that the code will start, for the rules to judge."""
        env, cwd = {**(self._options.env or {}), **Policy(env=env).env}, self._options.cwd
        if self._language == "bash":
            call = Call("shell", limits, command=code, env=env, cwd=cwd)
            return await self.shell(call, on_output)
        for command in commands:
            await Call("run", limits, command=command, env=env, cwd=cwd).admit(self.session)
        call = Call("run_cell", limits, code=code, language=self._language, env=env, cwd=cwd)
        return await self.cell(call, on_output)

    async def close(self) -> None:
        """End the REPL process, and every process that it started."""
        repls: list[ReplProcess | None] = [self._shell, self._interpreter, self._deno]
        for repl in filter(None, repls):
            await repl.dismiss()
