"""For a guest on another machine: its source is sent there, and one stream carries everything.

The e2b back end and remote container engines use this. It runs in the caller.
"""

from __future__ import annotations

import functools
import glob
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from ringfence.backends import reports
from ringfence.backends.box import Launcher, Meter, Sample, Transport, marshalled, unnamed
from ringfence.backends.launching import PACKAGE
from ringfence.backends.reports import Report
from ringfence.errors import SandboxError, Unavailable
from ringfence.plan import gitsettings, network_config, system
from ringfence.plan.network_config import EXPLICIT_ADDRESS, NetworkConfig, proxy_variables
from ringfence.policy import Policy

_SENT = (
    "errors guest/* guest/files/* guest/python/* linux/* safefs/__init__ "
    "safefs/folders safefs/globs "
    "platform/__init__ backends/__init__ backends/reports backends/e2b/__init__ "
    "backends/e2b/guest backends/e2b/shim backends/docker/__init__ backends/docker/counters "
    "backends/docker/remote_guest"
)
_ALWAYS_ON = ("non_root", "drop_capabilities", "no_new_privileges")


def boot() -> str:
    """A program for `python -c`, which reads a `greeting` from standard input."""
    return _sources()["ringfence.guest.entry"]


def greeting(plan: Mapping[str, object]) -> bytes:
    """The guest's source and its plan, after their length in ten digits."""
    sent = marshalled((_sources(), plan))
    return b"%10d" % len(sent) + sent


def base_files(
    top: str, network: NetworkConfig, tools: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """The files beneath `top`, and the variables, for git, the proxy and the gate."""
    texts, env = gitsettings.defaults(top)
    if network.mode == "proxy":
        texts[bundle := f"{top}/certificates.pem"] = network.certificates + network.authority
        env |= network_config.variables(bundle)
        env |= {"RINGFENCE_PROXY": EXPLICIT_ADDRESS, **proxy_variables()}
    if tools:
        module = f"{top}/python/ringfence_tools.py"
        texts[module] = _sources()["ringfence.guest.tools"]
        texts[f"{top}/bin/ringfence-tool"] = system.runner("python", "-I", "-S", module)
        env["PYTHONPATH"] = os.path.dirname(module)
    return texts, env


def rlimits(policy: Policy) -> dict[str, int]:
    """By name, as their numbers differ on macOS."""
    return {"CORE": 0, "NOFILE": policy.open_files or -1, "STACK": policy.stack or -1}


def refuse(
    policy: Policy, elsewhere: str, on_the_host: Iterable[str], lacks: Iterable[str]
) -> None:
    """Raise `Unavailable` for a field that names the host's files, or that the back end `lacks`."""
    for name in (name for name in on_the_host if getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}; remove {name}, and use `files` and `collect`")
    for name in (name for name in lacks if getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}, where this can't be done; remove {name}")
    for name in (name for name in _ALWAYS_ON if not getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}, where it is always on; use native")
    if policy.seccomp not in (None, "default"):
        raise Unavailable(f'seccomp: {elsewhere}; use "default"')


class Stream(Protocol):
    """A remote sandbox, with a thread that relays between it and the socket `peer`."""

    peer: socket.socket

    def end(self) -> None: ...
    def wait(self) -> None: ...


class RemoteGuest(Launcher):
    """The remote sandbox ends when the channel closes."""

    def __init__(self, stream: Stream, carried: frozenset[str]) -> None:
        self._stream = stream
        self.transport = Transport(stream.peer, carried, unnamed)

    def kill(self) -> None:
        self.transport.shut_down()

    def wait(self) -> None:
        self._stream.end()
        self._stream.wait()


class ReportedMeter(Meter):
    """Gives the counters that the guest last reported, with one request under way at a time."""

    def __init__(
        self, guest: RemoteGuest, convert: Callable[[Report], Sample], silence: float = math.inf
    ) -> None:
        """The box is killed if a request goes unanswered for `silence` seconds."""
        self._guest, self._convert, self._silence = guest, convert, silence
        self._sample = Sample()
        self._asked_at: float | None = None

    def sample(self) -> Sample:
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self._guest.transport.tell(b"?")
        elif time.monotonic() - self._asked_at > self._silence:
            self._asked_at = math.inf
            self._guest.kill()
            raise SandboxError(f"it has not answered for {self._silence:g} s")
        return self._sample

    def hear(self, report: bytes) -> None:
        self._sample = self._convert(reports.parse(report))
        self._asked_at = None


@functools.cache
def _sources() -> dict[str, str]:
    found = {"ringfence": ""}
    for pattern in _SENT.split():
        for path in glob.glob(f"{pattern}.py", root_dir=PACKAGE):
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            with open(f"{PACKAGE}/{path}", encoding="utf-8") as file:
                found[f"ringfence.{name}"] = file.read()
    return found
