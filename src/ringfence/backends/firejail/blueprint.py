"""What firejail can do for this user, and what it is asked for."""

from __future__ import annotations

import os

from ringfence.backends.access import Access
from ringfence.backends.firejail import profile
from ringfence.backends.grounds import Grounds
from ringfence.backends.launching import PACKAGE
from ringfence.backends.native import host
from ringfence.backends.native.walls import Wall
from ringfence.backends.wrapped.blueprint import Orders, WrappedBlueprint
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.errors import Unavailable
from ringfence.launcher import HOSTNAME
from ringfence.launcher.wrapped.lodger import OWN_PID
from ringfence.linux import landlock
from ringfence.linux.seccomp import bpf, rules
from ringfence.linux.seccomp.numbers import numbers
from ringfence.policy import Policy

_LIST = 1 << 3  # Landlock's READ_DIR
_SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")


class FirejailBlueprint(WrappedBlueprint):
    backend = "firejail"

    def __init__(self, program: str, policy: Policy, wall: Wall, access: Access) -> None:
        self.reaches_in = host.is_privileged()
        super().__init__(program, policy, wall, access)
        if policy.devices:
            raise Unavailable("devices: firejail can't pass single devices; use bubblewrap")
        if "non_root" in self.enforced:
            self.enforced["non_root"] = "uid 0, no capabilities" if wall.user.is_root else "caller"
        assert self._disk
        self._view = profile.plan(policy, access, wall, self._disk)
        self._flags = ["--quiet", "--deterministic-shutdown"]
        self._flags += ["--net=none"] * (wall.wiring.mode != "host")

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

    def lay_grounds(self, beside: Grounds | None) -> Grounds:
        assert self._disk
        return Grounds(self.policy, self.access, self._disk, beside)

    def orders(self, grounds: Grounds, beside: WrappedBox | None) -> Orders:
        wall, tools = self.wall, bool(self.wall.layout.tools)
        view = self._view.of_box(grounds, self.policy, seeded=self.reaches_in and not beside)
        env = grounds.variables(wall.user.name, wall.runtime.python, wall.wiring, tools)
        lines = view.lines()
        if wall.wiring.mode != "host":
            lines += [*profile.OWN_NETWORK, f"hosts-file {self._save_hosts(grounds)}"]
        with open(path := f"{grounds.root}/firejail.profile", "xb") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        command = self.lodger_command(PACKAGE, beside)
        orders = Orders(
            # After a "--" it would hand the command to a shell.
            [self.program, *self._flags, f"--profile={path}", *command],
            grounds.cwd,
            env,
            amendments=view.amendments(),
            tmpfs=view.tmpfs,
            terms={path: (place.writable, place.noexec) for path, place in view.places.items()},
            shown={path: place.identity for path, place in view.places.items() if place.identity},
            covered=view.covered(),
            patterns=view.patterns(),
        )
        orders.terms |= {"/dev": (True, False), "/proc": (not wall.user.is_root, False)}
        orders.terms |= dict.fromkeys(view.tmpfs, (True, self.policy.noexec))
        orders.overrides = {
            "rules": self._rules(view, grounds),
            "scripts": grounds.run,
            "tools": grounds.tools * tools,
            "shield": _shield(),
        }
        return orders

    def describe(self) -> dict[str, list[str]]:
        common = self._description()
        return {
            "wrapper": [" ".join([self.program, *self._flags])],
            "scratch space": [f"{self._disk}, with a copy for each overlay"],
            "profile": self._view.lines(),
            **{heading: common[heading] for heading in ("user", "seccomp")},
        }

    def _rules(self, view: profile.View, grounds: Grounds) -> list[tuple[str, int]]:
        proc = landlock.READ if self.wall.user.is_root else landlock.WRITE
        found = [("/", _LIST), ("/etc", landlock.READ), ("/proc", proc)]
        found += [("/dev", landlock.READ | landlock.WRITE_FILE)]
        found += [(path, landlock.WRITE) for path in view.tmpfs]
        found += [(grounds.tools, landlock.CONNECT)] * bool(self.wall.layout.tools)
        found += [(grounds.cwd, landlock.WRITE)] * bool(self.wall.layout.seed)
        granted = {grant.path for grant in self.access.grants}
        for path, place in view.places.items():
            # A socket of the host's is a service: naming its folder doesn't open it.
            connect = landlock.CONNECT * (path in granted and not os.path.isdir(path))
            found.append((path, (landlock.WRITE if place.writable else landlock.READ) | connect))
        return found

    def _save_hosts(self, grounds: Grounds) -> str:
        with open(path := f"{grounds.root}/hosts", "x") as file:
            file.write(f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n")
        return path


def _shield() -> bytes:
    """A seccomp program that drops signals for the guest and for pid 1, as if it were pid 1."""
    table = numbers(os.uname().machine)
    ours = (1, OWN_PID, *(number & 0xFFFFFFFF for number in (-1, -OWN_PID)))
    decisions: list[bpf.Decision] = [bpf.ALLOW] * (max(table.values()) + 2)
    dropped = bpf.one_of(bpf.low(0), ours, bpf.ERRNO, bpf.ALLOW)
    refused = bpf.one_of(bpf.low(0), ours, rules.REFUSE, bpf.ALLOW)
    for name in _SIGNALLING:
        decisions[table[name]] = dropped
    for name in ("pidfd_open", "prlimit64"):
        decisions[table[name]] = refused
    # Our own program, which is installed first, ends a process of any other ABI.
    return bpf.assemble(bpf.by_number(decisions))
