"""Assembles a box on `wasm`: a few folders, and a relay thread that lends each job a worker."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ringfence.backends.box import (
    Box,
    Launcher,
    Meter,
    Sample,
    Storage,
    Transport,
    starting,
    unnamed,
)
from ringfence.backends.wasm import workers
from ringfence.backends.wasm.messages import Plan
from ringfence.backends.wasm.path_rules import GrantedPaths
from ringfence.backends.wasm.preopens import TEMP, Preopens
from ringfence.backends.wasm.relay import Relay
from ringfence.plan import system
from ringfence.plan.access import Access
from ringfence.platform.portable import socket_pair
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica


class _RelayLauncher(Launcher):
    """The relay ends every job when its channel closes."""

    def __init__(self, relay: Relay, transport: Transport) -> None:
        self._relay, self._transport = relay, transport

    def kill(self) -> None:
        self._transport.shut_down()

    def wait(self) -> None:
        self._transport.channel.close()  # On Windows, only this wakes a relay that is sending.
        self._relay.wait()

    def forget(self) -> None:
        self._relay.forget()


class _RelayMeter(Meter):
    def __init__(self, relay: Relay, preopens: Preopens) -> None:
        self._relay, self._preopens = relay, preopens

    def sample(self) -> Sample:
        return self._relay.sample._replace(disk=self._preopens.used)

    def begin_run(self) -> None:
        self._preopens.begin_run()

    def survey_due(self, *, final: bool) -> bool:
        return self._preopens.survey_due(final=final)

    def survey(self) -> None:
        self._preopens.survey(self._relay.nameless_files())


class _PreopenStorage(Storage):
    """Idle workers are kept for as long as any box has its folders."""

    def __init__(self, preopens: Preopens) -> None:
        self.preopens, self.cwd = preopens, preopens.cwd

    def open_layer(self) -> Replica | None:
        return self.preopens.open_layer()

    def remove(self) -> None:
        self.preopens.remove()
        workers.let_go(self)


def start(policy: Policy, access: Access, granted: GrantedPaths, beside: Box | None = None) -> Box:
    shared = None
    if beside:
        assert isinstance(beside.storage, _PreopenStorage)
        shared = beside.storage.preopens
    with starting(RuntimeError) as undo:
        preopens = Preopens(policy, access, granted, shared)
        undo.callback(preopens.remove)
        env = {"HOME": preopens.home, "TMPDIR": TEMP, **system.PYTHON}
        env |= dict.fromkeys(("USER", "LOGNAME"), "sandbox")
        limits = policy.memory, policy.disk, policy.open_files, policy.noexec
        plan = Plan(preopens.mounts, preopens.cwd, env, *limits)
        channel, theirs = map(undo.enter_context, socket_pair())
        transport, storage = Transport(channel, rename=unnamed), _PreopenStorage(preopens)
        transport.asks_tools = True
        workers.hold(storage)
        undo.callback(workers.let_go, storage)
        relay = Relay(theirs, plan, workers.pool(), partial(_ask_tool, transport))
    launcher = _RelayLauncher(relay, transport)
    return Box(launcher, transport, lambda: _RelayMeter(relay, preopens), storage, interval=0.02)


def _ask_tool(transport: Transport, request: bytes) -> bytes:
    if transport.answer_tool is None:
        return b'{"denied": "this sandbox has no tools; open it with `grant`"}'
    return transport.answer_tool(request)
