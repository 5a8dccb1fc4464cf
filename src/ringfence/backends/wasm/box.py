"""A box on `wasm`: a few folders, and a relay that lends each job a worker."""

from __future__ import annotations

import contextlib
import socket
from typing import TYPE_CHECKING

from ringfence.backends.base import Sample
from ringfence.backends.box import Box, starting
from ringfence.backends.wasm import workers
from ringfence.backends.wasm.messages import Plan
from ringfence.backends.wasm.preopens import TEMP, Plot
from ringfence.backends.wasm.relay import Relay
from ringfence.plan import system
from ringfence.platform.portable import socket_pair

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica
    from ringfence.backends.wasm.blueprint import WasmBlueprint


class WasmBox(Box):
    interval = 0.02
    asks_tools = True

    def __init__(self, blueprint: WasmBlueprint, beside: WasmBox | None) -> None:
        policy, self.listeners = blueprint.policy, []
        with starting(RuntimeError) as undo:
            shared = beside._plot if beside else None
            self._plot: Plot = Plot(policy, blueprint.access, blueprint.places, shared)
            undo.callback(self._plot.remove)
            self.cwd = cwd = self._plot.cwd
            env = {"HOME": self._plot.home, "TMPDIR": TEMP, **system.PYTHON}
            env |= dict.fromkeys(("USER", "LOGNAME"), "sandbox")
            limits = policy.memory, policy.disk, policy.open_files, policy.noexec
            plan = Plan(self._plot.mounts, cwd, env, *limits)
            self.channel, theirs = map(undo.enter_context, socket_pair())
            workers.hold(self)
            undo.callback(workers.let_go, self)
            self._relay = Relay(theirs, plan, workers.stock(), self._ask_tool)

    def _ask_tool(self, request: bytes) -> bytes:
        if self.answer_tool is None:
            return b'{"denied": "this sandbox has no tools; open it with `grant`"}'
        return self.answer_tool(request)

    def adopt(self, names: list[str], fds: list[int]) -> None:
        pass

    def sample(self) -> Sample:
        return self._relay.sample._replace(disk=self._plot.used)

    def begin_run(self) -> None:
        self._plot.begin_run()

    def survey_due(self, *, final: bool) -> bool:
        return self._plot.survey_due(final=final)

    def survey(self) -> None:
        self._plot.survey(self._relay.nameless_files())

    def open_layer(self) -> Replica | None:
        return self._plot.open_layer()

    def kill(self) -> None:
        """The relay ends every job when its channel closes."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        self.kill()
        self.channel.close()  # On Windows, only this wakes a relay that is sending.
        self._relay.wait()
        self._plot.remove()
        workers.let_go(self)

    def forget(self) -> None:
        self.channel.close()
        self._relay.forget()
