"""Confines a direct box on macOS, by starting its guest under sandbox-exec with a profile."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import socket
import subprocess
from collections.abc import Iterable, Iterator

from ringfence.backends import direct
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.box import Storage, Transport
from ringfence.backends.direct import Command, Confinement, Isolation
from ringfence.backends.directories import Directories, DirectoryStorage
from ringfence.backends.seatbelt import admission, path_rules, profile
from ringfence.backends.seatbelt.profile import PathRule, Profile
from ringfence.errors import PolicyError, Unavailable
from ringfence.plan import system
from ringfence.plan.network_config import Needs
from ringfence.platform import darwin
from ringfence.policy import Policy

MAX_ARGUMENTS = 768 << 10  # bytes of profile and paths; macOS allows a program 1 MiB
_LINUX_ONLY = ("drop_capabilities", "seccomp")
_NETWORK = {"none": {"network": "seatbelt"}, "proxy": {"network": "seatbelt+proxy"}, "host": {}}
_SPARE_PROCESSES = 512
_BACKLOG = 128
# Python can't lower its own stack limit on macOS, since it is linked with a stack of its own size.
_LIMIT_THEN_RUN = 'ulimit -s "$1" && ulimit -u "$2" && shift 2 && exec "$@"'


def prepare(policy: Policy, needs: Needs) -> Blueprint:
    for refusal in _refusals(policy):
        raise Unavailable(refusal)
    if problem := admission.problem():
        raise Unavailable(problem)
    return direct.prepare("seatbelt", SeatbeltConfinement, policy, needs)


def _refusals(policy: Policy) -> Iterator[str]:
    for name in (*_LINUX_ONLY, "explain"):
        if name in policy.named and getattr(policy, name):
            yield f"{name}: macOS has no means for it; leave it out, or use a Linux VM"
    if "gpu" in policy.devices:
        yield "devices: seatbelt can't open the GPU to a sandbox; leave it out"
    if policy.non_root and os.geteuid() == 0:
        yield "non_root: seatbelt keeps the caller's user; run as another, or set non_root=False"


class SeatbeltConfinement(Confinement):
    interval = 0.02  # A sample looks at every process of the user's.

    def __init__(self, isolation: Isolation) -> None:
        super().__init__(isolation, isolation.limits_enforced())
        policy = isolation.policy
        mechanisms = {
            **dict.fromkeys(("read_only", "noexec", "no_new_privileges"), "seatbelt"),
            **dict.fromkeys(_LINUX_ONLY, "not applicable"),
            "non_root": "check",
        }
        self.enforced |= {"files": "seatbelt", **_NETWORK[isolation.network.mode]}
        self.enforced |= {name: how for name, how in mechanisms.items() if getattr(policy, name)}
        self._rules, self._links = path_rules.of_host(
            policy, isolation.access, isolation.interpreter
        )
        self._devices = system.devices(policy.devices)

    def profile(self, mark: str, own: Iterable[PathRule], port: int) -> Profile:
        own = list(own)
        return profile.write(
            profile.Permissions(
                [*self._rules, *own],
                mark,
                self._links,
                sockets=[path for path, mode in own if mode == profile.WRITE],
                devices=self._devices,
                noexec=self.isolation.policy.noexec,
                host_network=self.isolation.network.mode == "host",
                proxy_port=port,
            )
        )

    def describe(self) -> dict[str, list[str]]:
        text, parameters = self.profile("", [], 0)
        return {
            **self.isolation.describe(),
            "profile, but for each box's folder and proxy port": text.splitlines(),
            "parameters": [f"{name}={path}" for name, path in parameters.items() if path],
        }

    def storage(self, directories: Directories) -> Storage:
        return _LockableStorage(directories, directories.cwd)

    def wrap(self, guest: Command, directories: Directories, transport: Transport) -> Command:
        mark = f"ringfence.{os.urandom(16).hex()}"
        env = self._variables(guest.env, transport)
        port = transport.proxy[0] if transport.proxy else 0
        return Command([*self._prefix(directories, mark, port), *guest.argv], env, mark)

    def _variables(self, env: dict[str, str], transport: Transport) -> dict[str, str]:
        """This also opens the proxy's listeners, whose port the variables name."""
        # Only the newest versions have C.UTF-8.
        env["LANG"] = "en_US.UTF-8"
        if os.path.isdir(brewed := f"{path_rules.HOMEBREW[0]}/bin"):
            env["PATH"] = env["PATH"].replace(system.PATH[0], f"{brewed}:{system.PATH[0]}", 1)
        if self.isolation.network.mode == "proxy":
            transport.listeners += map(transport.keep, _listen_on_loopback())
            port, login = _port_of(transport.listeners[0]), f"box:{os.urandom(16).hex()}"
            transport.proxy = port, login
            names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
            env |= dict.fromkeys(names, f"http://{login}@127.0.0.1:{port}")
            env |= {"RINGFENCE_PROXY": f"127.0.0.1:{port}", "NODE_USE_ENV_PROXY": "1"}
        return env

    def _prefix(self, directories: Directories, mark: str, port: int) -> list[str]:
        own = path_rules.of_box(self.isolation.access, directories)
        arguments = self.profile(mark, own, port).arguments()
        if sum(len(os.fsencode(each)) + 9 for each in arguments) > MAX_ARGUMENTS:
            raise PolicyError("hide: too many paths for one profile; hide their folders")
        stack, processes = self.isolation.policy.stack, self.isolation.policy.processes
        # The kernel counts all of the user's processes. So this only keeps a fork bomb from
        # filling their table before the monitor's next look.
        most = processes and len(darwin.processes()) + 2 * processes + _SPARE_PROCESSES
        limits = (
            _capped(resource.RLIMIT_STACK, stack, 1024),
            _capped(resource.RLIMIT_NPROC, most, 1),
        )
        confined = [admission.SANDBOX_EXEC, *arguments, "--"]
        return ["/bin/bash", "-c", _LIMIT_THEN_RUN, "ringfence", *limits, *confined]


class _LockableStorage(DirectoryStorage):
    def remove(self) -> None:
        super().remove()
        if os.path.exists(root := self.directories.root):
            # A program can flag its files, or give them an ACL, so that nobody may delete them.
            for unlock in (["/usr/bin/chflags", "-RP", "0"], ["/bin/chmod", "-RPN"]):
                with contextlib.suppress(OSError):
                    subprocess.run([*unlock, root], capture_output=True)
            self.directories.remove()


def _capped(which: int, wanted: int | None, unit: int) -> str:
    """A limit as `ulimit` takes it."""
    hard = resource.getrlimit(which)[1]
    if hard == resource.RLIM_INFINITY:
        return str(wanted // unit) if wanted else "unlimited"
    return str(min(wanted or hard, hard) // unit)


def _listen_on_loopback() -> list[int]:
    """One port in both families: a profile can only say "localhost", and both must be ours."""
    for _ in range(20):
        with socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) as first:
            address = "::1", first.getsockname()[1]
            try:
                second = socket.create_server(address, family=socket.AF_INET6, backlog=_BACKLOG)
            except OSError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    return [first.detach()]
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return [first.detach(), second.detach()]
    raise OSError(errno.EADDRINUSE, "no free port for the proxy")


def _port_of(listener: int) -> int:
    with socket.socket(fileno=os.dup(listener)) as copy:
        return int(copy.getsockname()[1])
