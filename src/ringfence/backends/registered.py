"""Runs a third party's back end: its launcher becomes the confinement of a direct box.

This plans what the sandbox may see, and refuses any policy that the launcher doesn't claim to
enforce in full. It runs in the caller.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

from ringfence.backends import direct, launching
from ringfence.backends.base import Backend, Guest, PathRule
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.box import Transport
from ringfence.backends.direct import Command, Confinement, Isolation
from ringfence.backends.directories import Directories
from ringfence.errors import Unavailable
from ringfence.linux import calls, seccomp
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest
from ringfence.plan import file_guard, python_files, system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.plan.mount_tree import mount_over
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_Rules = dict[str, Literal["read", "write", "none"]]

_NEED_THE_PROXY = ("allow_hosts", "deny_hosts", "pin_hosts", "secrets", "bandwidth")
_LAUNCHERS_FIELDS = ("noexec", "devices", "non_root", "drop_capabilities", "seccomp")
_NO_RLIMIT = 0xFFFF
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts")


def prepare(backend: Backend, policy: Policy, needs: Needs) -> Blueprint:
    for name in (*_NEED_THE_PROXY, "explain"):
        if getattr(policy, name):
            raise _refusal(backend, name)
    profile = seccomp.programs(policy.seccomp, noexec=policy.noexec)[1:]
    filters = _own_filter(policy.seccomp == "default", policy.noexec), *profile
    # With no proxy, no approval could open a host.
    isolation, key = direct.plan(policy, needs._replace(asks=False))
    access = isolation.access
    isolation = isolation._replace(access=file_guard.masked(access, has_landlock=False))
    restricted: list[Mount] = []
    if access.grants or access.hidden:
        rules = _host_rules(isolation)[0]
        _refuse_protected_links(backend, access, rules)
        restricted = _restricted(access, rules)
    confine = partial(_ByLauncher, backend, filters, restricted)
    return direct.obtain(backend.name, confine, isolation, (key, filters, *restricted))


@cache
def _own_filter(allowlist: bool, noexec: bool) -> bytes:
    """The guest runs under this too, so it must allow setting the rlimit that tags each job."""
    machine = seccomp.machine()
    decisions = seccomp.decisions(machine, allowlist=allowlist, noexec=noexec, tag_limit=_NO_RLIMIT)
    return seccomp.assemble(machine, decisions)


def _refusal(backend: Backend, field: str) -> Unavailable:
    return Unavailable(f"{field}: {backend.name} can't enforce it; use another back end")


def _refuse_protected_links(backend: Backend, access: Access, rules: _Rules) -> None:
    """No rule can name a link, so a sandbox could aim it at a file of its own."""
    for path in access.protected:
        if os.path.islink(path) and _access_at(rules, path) == "write":
            raise Unavailable(
                f"write: {backend.name} can't protect the link {path!r}; replace it with what it "
                'leads to, or use workspace_mode="overlay" or another back end'
            )


def _restricted(access: Access, rules: _Rules) -> list[Mount]:
    """The policy's paths that have less access than the folder around them.

    A launcher's mount falls off such a path if the host replaces it.
    """
    named = {*(path for path, _ in access.grants), *access.hidden}
    restricted = []
    for path, how in rules.items():
        around = _access_at(rules, os.path.dirname(path))
        if nearest(path, named) and how not in (around, "write") and around != "none":
            with contextlib.suppress(FileNotFoundError):
                restricted.append(mount_over("mask" if how == "none" else "pin", path))
    return restricted


class _ByLauncher(Confinement):
    may_renumber_pids = True

    def __init__(
        self,
        backend: Backend,
        filters: Sequence[bytes],
        restricted: list[Mount],
        isolation: Isolation,
    ) -> None:
        policy = isolation.policy
        self.mounted_over = {step.target: step.identity for step in restricted if step.identity}
        self.masked_endpoints = {step.target for step in restricted if step.endpoint}
        self._launcher, self._filters = backend.launcher(policy), filters
        wanted = {"files": "backend"} | ({} if policy.host_network else {"network": "host_network"})
        wanted |= {name: name for name in _LAUNCHERS_FIELDS if getattr(policy, name)}
        for claim, field in wanted.items():
            if claim not in self._launcher.enforced:
                raise _refusal(backend, field)
        enforced = isolation.limits_enforced() | {k: self._launcher.enforced[k] for k in wanted}
        enforced |= {"read_only": enforced["files"]} if policy.read_only else {}
        enforced |= {"no_new_privileges": "prctl"} if policy.no_new_privileges else {}
        super().__init__(isolation, enforced)

    def describe(self) -> dict[str, list[str]]:
        rules = sorted(_host_rules(self.isolation)[0].items())
        return {"paths": [f"{how} {path}" for path, how in rules], **self.isolation.describe()}

    def wrap(self, guest: Command, directories: Directories, transport: Transport) -> Command:
        rules, links = _host_rules(self.isolation)
        # Other boxes' folders stay closed, even to a policy that opens all the rest.
        _close(rules, os.path.dirname(os.path.dirname(directories.root)))
        rules |= dict.fromkeys(directories.roots, "read")
        rules |= dict.fromkeys(directories.own, "write")
        _pin_ancestors(rules)
        paths = [PathRule(path, rules[path]) for path in sorted(rules, key=lambda p: p.split("/"))]
        links = {path: text for path, text in links.items() if not _is_shown(rules, path)}
        filters = [_as_file(program, transport) for program in self._filters]
        argv = self._launcher.command(Guest(guest.argv, paths, links, filters))
        return Command(argv, guest.env, passed=filters)


def _host_rules(isolation: Isolation) -> tuple[_Rules, dict[str, str]]:
    """The rules for the host's paths as they are now, and the links that lead to those paths."""
    policy, access = isolation.policy, isolation.access
    files = python_files.of(isolation.interpreter)
    python = files.select(access)
    links = dict(access.links)
    rules: _Rules = {}
    shared = _NETWORK_FILES * policy.host_network
    for path in filter(os.path.exists, (*system.PROGRAMS, *system.settings(), *shared)):
        real, on_the_way = trace(path)
        links |= on_the_way
        if not _is_shown(rules, real) and not nearest(real, access.hidden):
            rules[real] = "read"
    links = files.links | {p: text for p, text in links.items() if not nearest(p, access.hidden)}
    home = os.path.realpath(home_folder())
    if home not in (*rules, *system.PATH):  # A home folder may lie among the system's.
        _close(rules, home)
    for path, mode in access.grants:
        if mode != "overlay" and not nearest(path, access.hidden):
            rules[path] = "write" if mode == "write" and not policy.read_only else "read"
    # A sandbox gets the copy. The real folder would take writes unreviewed, and show git's tokens.
    for path in isolation.granted("overlay"):
        _close(rules, path)
    # The host runs this Python, so it stays read-only even inside a writable folder.
    installed = [*map(os.path.realpath, isolation.interpreter.prefixes), launching.PACKAGE]
    for path in (*python.paths, launching.PACKAGE):
        if not _is_shown(rules, path) or nearest(path, [*installed, *access.withheld]):
            rules[path] = "read"
    # A launcher can't show a masked copy, so a file with a token in it is closed.
    withheld = (*access.withheld, *access.with_tokens(), *python.withheld, *system.NOT_PROGRAMS)
    for path in (*access.hidden, *(path for path in withheld if path not in python.paths)):
        _close(rules, path)
    # Last, since a rule beneath a closed folder would open that path again.
    for path in filter(_is_real, access.protected):
        if _access_at(rules, path) == "write":
            rules[path] = "read"
    return rules, links


def _pin_ancestors(rules: _Rules) -> None:
    """Give a rule to each writable folder above another, since renaming one frees that path."""
    for path in list(rules):
        folder = os.path.dirname(path)
        while folder not in rules and _access_at(rules, folder) == "write":
            rules[folder] = "write"
            folder = os.path.dirname(folder)


def _close(rules: _Rules, path: str) -> None:
    if _is_shown(rules, path) and _is_real(path):
        rules[path] = "none"


def _is_shown(rules: _Rules, path: str) -> bool:
    return _access_at(rules, path) != "none"


def _access_at(rules: _Rules, path: str) -> str:
    return rules.get(nearest(path, rules) or "/", "none")


def _is_real(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _as_file(program: bytes, transport: Transport) -> int:
    fd = transport.keep(calls.memfd_create("seccomp"))
    os.pwrite(fd, program, 0)
    return fd
