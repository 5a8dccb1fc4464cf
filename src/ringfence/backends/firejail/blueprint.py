"""What firejail can do for this user, and what it is asked for."""

from __future__ import annotations

import os

from ringfence.backends import host
from ringfence.backends.directories import Directories
from ringfence.backends.firejail import profile
from ringfence.backends.isolated import Isolation
from ringfence.backends.launching import PACKAGE
from ringfence.backends.wrapped.blueprint import JobSpecs, WrappedBlueprint
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.backends.wrapped.guest import OWN_PID
from ringfence.errors import Unavailable
from ringfence.guest import HOSTNAME
from ringfence.linux import landlock, seccomp
from ringfence.linux.seccomp import bpf
from ringfence.linux.seccomp.numbers import numbers
from ringfence.plan.access import Access
from ringfence.policy import Policy

_LIST = 1 << 3  # Landlock's READ_DIR
_SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")


class FirejailBlueprint(WrappedBlueprint):
    backend = "firejail"

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        self.reaches_in = host.is_privileged()
        super().__init__(program, policy, isolation, access)
        if policy.devices:
            raise Unavailable("devices: firejail can't pass single devices; use bubblewrap")
        if "non_root" in self.enforced:
            self.enforced["non_root"] = (
                "uid 0, no capabilities" if isolation.user.is_root else "caller"
            )
        assert self._disk
        self._view = profile.plan(policy, access, isolation, self._disk)
        self._flags = ["--quiet", "--deterministic-shutdown"]
        self._flags += ["--net=none"] * (isolation.network_config.mode != "host")

    @staticmethod
    def identity(policy: Policy) -> host.Identity:
        if os.geteuid() == 0:
            if policy.non_root and "non_root" in policy.named:
                raise Unavailable(
                    "non_root: firejail keeps the caller's uid; run as an ordinary user, or use "
                    "bubblewrap"
                )
            return host.Identity("root", (0, 0), None, True)
        if not policy.non_root:
            raise Unavailable("non_root: firejail can't make a user root inside; use bubblewrap")
        return host.identity(non_root=True)

    def lay_directories(self, beside: Directories | None) -> Directories:
        assert self._disk
        return Directories(self.policy, self.access, self._disk, beside)

    def specs(self, directories: Directories, beside: WrappedBox | None) -> JobSpecs:
        isolation, tools = self.isolation, bool(self.isolation.layout.tools)
        view = self._view.of_box(directories, self.policy, seeded=self.reaches_in and not beside)
        env = directories.variables(
            isolation.user.name, isolation.runtime.python, isolation.network_config, tools
        )
        lines = view.lines()
        if isolation.network_config.mode != "host":
            lines += [*profile.OWN_NETWORK, f"hosts-file {self._save_hosts(directories)}"]
        with open(path := f"{directories.root}/firejail.profile", "xb") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        command = self.guest_command(PACKAGE, beside)
        specs = JobSpecs(
            # After a "--" it would hand the command to a shell.
            [self.program, *self._flags, f"--profile={path}", *command],
            directories.cwd,
            env,
            amendments=view.amendments(),
            tmpfs=view.tmpfs,
            terms={path: (place.writable, place.noexec) for path, place in view.places.items()},
            shown={path: place.identity for path, place in view.places.items() if place.identity},
            covered=view.covered(),
            patterns=view.patterns(),
        )
        specs.terms |= {"/dev": (True, False), "/proc": (not isolation.user.is_root, False)}
        specs.terms |= dict.fromkeys(view.tmpfs, (True, self.policy.noexec))
        specs.overrides = {
            "rules": self._rules(view, directories),
            "scripts": directories.run,
            "tools": directories.tools * tools,
            "shield": _shield(),
        }
        return specs

    def describe(self) -> dict[str, list[str]]:
        common = self._description()
        return {
            "wrapper": [" ".join([self.program, *self._flags])],
            "scratch space": [f"{self._disk}, with a copy for each overlay"],
            "profile": self._view.lines(),
            **{heading: common[heading] for heading in ("user", "seccomp")},
        }

    def _rules(self, view: profile.View, directories: Directories) -> list[tuple[str, int]]:
        proc = landlock.READ if self.isolation.user.is_root else landlock.WRITE
        found = [("/", _LIST), ("/etc", landlock.READ), ("/proc", proc)]
        found += [("/dev", landlock.READ | landlock.WRITE_FILE)]
        found += [(path, landlock.WRITE) for path in view.tmpfs]
        found += [(directories.tools, landlock.CONNECT)] * bool(self.isolation.layout.tools)
        found += [(directories.cwd, landlock.WRITE)] * bool(self.isolation.layout.seed)
        granted = {grant.path for grant in self.access.grants}
        for path, place in view.places.items():
            # A socket of the host's is a service: naming its folder doesn't open it.
            connect = landlock.CONNECT * (path in granted and not os.path.isdir(path))
            found.append((path, (landlock.WRITE if place.writable else landlock.READ) | connect))
        return found

    def _save_hosts(self, directories: Directories) -> str:
        with open(path := f"{directories.root}/hosts", "x") as file:
            file.write(f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n")
        return path


def _shield() -> bytes:
    """A seccomp program that drops signals for the guest and for pid 1, as if it were pid 1."""
    table = numbers(os.uname().machine)
    ours = (1, OWN_PID, *(number & 0xFFFFFFFF for number in (-1, -OWN_PID)))
    decisions: list[bpf.Decision] = [bpf.ALLOW] * (max(table.values()) + 2)
    dropped = bpf.one_of(bpf.low(0), ours, bpf.ERRNO, bpf.ALLOW)
    refused = bpf.one_of(bpf.low(0), ours, seccomp.REFUSE, bpf.ALLOW)
    for name in _SIGNALLING:
        decisions[table[name]] = dropped
    for name in ("pidfd_open", "prlimit64"):
        decisions[table[name]] = refused
    # Our own program, which is installed first, ends a process of any other ABI.
    return bpf.assemble(bpf.by_number(decisions))
