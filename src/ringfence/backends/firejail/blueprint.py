"""Plans a `firejail` sandbox, in the caller, and writes each box's profile."""

from __future__ import annotations

import os

from ringfence.backends import host, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box, starting
from ringfence.backends.directories import Directories
from ringfence.backends.firejail import profile
from ringfence.backends.firejail.profile import HostView
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.launching import PACKAGE
from ringfence.backends.wrapped import box, planning
from ringfence.backends.wrapped.planning import BoxFolders, FirstBox, Wrapper, WrapperRequest
from ringfence.errors import Unavailable
from ringfence.guest import HOSTNAME
from ringfence.guest.confine_steps import OWN_PID
from ringfence.linux import cgroup_host, landlock, seccomp
from ringfence.linux.seccomp import bpf
from ringfence.linux.seccomp.bpf import numbers
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.plan.system import Identity
from ringfence.policy import Policy

_LIST = 1 << 3  # Landlock's READ_DIR
_SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")


def prepare(program: str, policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    host.require_kernel()
    user, access = _identity(policy), resolve_access(policy)
    isolation = planning.plan_wrapped(policy, needs, user, access)
    key = isolation.without_runtime(), program, scratch.parent()
    return plan_cache.obtain(
        policy, needs, key, lambda: FirejailBlueprint(program, policy, isolation, access)
    )


def _identity(policy: Policy) -> Identity:
    if os.geteuid() == 0:
        if policy.non_root and "non_root" in policy.named:
            raise Unavailable(
                "non_root: firejail keeps the caller's uid; run as an ordinary user, or use "
                "bubblewrap"
            )
        return Identity("root", (0, 0), None, True)
    if not policy.non_root:
        raise Unavailable("non_root: firejail can't make a user root inside; use bubblewrap")
    return host.identity(non_root=True)


class FirejailBlueprint(IsolatedBlueprint):
    backend = "firejail"
    disk: str

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        super().__init__(policy, isolation, scratch.parent(), cgroup_host.find())
        self._access, self._wrapper = access, Wrapper(reaches_in=host.is_privileged())
        self.copies_files = planning.copies_files(access)
        planning.refuse_unsupported(self, self._wrapper)
        if policy.devices:
            raise Unavailable("devices: firejail can't pass single devices; use bubblewrap")
        user = "uid 0, no capabilities" if isolation.user.is_root else "caller"
        self.replace_mechanisms({"non_root": user})
        self._view = profile.plan(policy, access, isolation, self.disk)
        self._command = [program, "--quiet", "--deterministic-shutdown"]
        self._command += ["--net=none"] * (isolation.network.mode != "host")

    def start(self, expected: str) -> Box:
        return self._start(expected, None)

    def start_beside(self, other: Box) -> Box:
        return self._start("", FirstBox.of(other).directories)

    def _start(self, expected: str, shared: Directories | None) -> Box:
        is_second = shared is not None
        with starting() as undo:
            directories = Directories(self.policy, self._access, self.disk, shared)
            undo.callback(directories.remove)
            seeds = self._wrapper.reaches_in and not is_second
            view = self._view.of_box(directories, self.policy, seeds=seeds)
            request = self._request(view, directories, is_second=is_second)
            plan = planning.wrapped_spec(
                self, self._wrapper, request, expected, is_second=is_second
            )
            # Firejail can't move a folder, so the box's own are at their paths on the host.
            plan["rules"] = self._landlock_rules(view, directories)
            plan["scripts"] = directories.run
            plan["tools"] = directories.tools if self.isolation.layout.tools else ""
            plan["shield"] = _signal_filter()
            folders = BoxFolders(directories, {}, None)
            return box.start(planning.launch(self, planning.SHIM, plan, plan["cwd"], folders))

    def describe(self) -> dict[str, list[str]]:
        common = super().describe()
        return {
            "wrapper": [" ".join(self._command)],
            "scratch space": [f"{self.disk}, with a copy for each overlay"],
            "profile": self._view.lines(),
            **{heading: common[heading] for heading in ("user", "seccomp")},
        }

    def _request(
        self, view: HostView, directories: Directories, *, is_second: bool
    ) -> WrapperRequest:
        isolation, tools = self.isolation, bool(self.isolation.layout.tools)
        env = directories.variables(
            isolation.user.name, isolation.runtime.python, isolation.network, tools
        )
        path = self._write_profile(view, directories)
        command = planning.guest_command(self.python, PACKAGE, is_second=is_second)
        terms = {path: (place.writable, place.noexec) for path, place in view.paths.items()}
        terms |= {"/dev": (True, False), "/proc": (not isolation.user.is_root, False)}
        terms |= dict.fromkeys(view.tmpfs, (True, self.policy.noexec))
        return WrapperRequest(
            # After a "--", firejail would hand the command to a shell.
            [*self._command, f"--profile={path}", *command],
            directories.cwd,
            env,
            amendments=view.amendments(),
            tmpfs=view.tmpfs,
            terms=terms,
            shown={path: place.identity for path, place in view.paths.items() if place.identity},
            covered=view.covered(),
            patterns=view.patterns(),
        )

    def _write_profile(self, view: HostView, directories: Directories) -> str:
        lines = view.lines()
        if self.isolation.network.mode != "host":
            with open(hosts := f"{directories.root}/hosts", "x") as text:
                text.write(f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n")
            lines += [*profile.OWN_NETWORK, f"hosts-file {hosts}"]
        with open(path := f"{directories.root}/firejail.profile", "xb") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        return path

    def _landlock_rules(self, view: HostView, directories: Directories) -> list[tuple[str, int]]:
        proc = landlock.READ if self.isolation.user.is_root else landlock.WRITE
        found = [("/", _LIST), ("/etc", landlock.READ), ("/proc", proc)]
        found += [("/dev", landlock.READ | landlock.WRITE_FILE)]
        found += [(path, landlock.WRITE) for path in view.tmpfs]
        found += [(directories.tools, landlock.CONNECT)] * bool(self.isolation.layout.tools)
        found += [(directories.cwd, landlock.WRITE)] * bool(self.isolation.layout.seed)
        granted = {grant.path for grant in self._access.grants}
        for path, place in view.paths.items():
            # A socket of the host's is a service: naming its folder doesn't open it.
            connect = landlock.CONNECT * (path in granted and not os.path.isdir(path))
            found.append((path, (landlock.WRITE if place.writable else landlock.READ) | connect))
        return found


def _signal_filter() -> bytes:
    """A seccomp program that drops a job's signals to the guest and to firejail's pid 1.

    Linux protects only pid 1 from them, and under firejail the guest is not pid 1.
    """
    table = numbers(os.uname().machine)
    ours = (1, OWN_PID, *(number & 0xFFFFFFFF for number in (-1, -OWN_PID)))
    decisions: list[bpf.Decision] = [bpf.ALLOW] * (max(table.values()) + 2)
    dropped = bpf.one_of(bpf.low(0), ours, bpf.ERRNO, bpf.ALLOW)
    refused = bpf.one_of(bpf.low(0), ours, seccomp.REFUSE, bpf.ALLOW)
    for name in _SIGNALLING:
        decisions[table[name]] = dropped
    for name in ("pidfd_open", "prlimit64"):
        decisions[table[name]] = refused
    # The policy's program, which is installed first, ends a process of any other ABI.
    return bpf.assemble(bpf.by_number(decisions))
