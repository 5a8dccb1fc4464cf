"""What `wasm` enforces of a policy, and what it refuses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ringfence.backends.blueprint import Blueprint
from ringfence.backends.box import Box
from ringfence.backends.portable_directories import resolve_access, sweep
from ringfence.backends.wasm import box, installation, path_rules, workers
from ringfence.backends.wasm.worker.commands import is_python
from ringfence.errors import Unavailable
from ringfence.paths import within
from ringfence.plan.access import Access
from ringfence.plan.network_config import Needs
from ringfence.platform import HAS_RLIMITS
from ringfence.platform.portable import after_fork
from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS

REMEMBERED = 32

_ELSEWHERE = 'use isolation="process" or stronger'
_NO_NETWORK = f"wasm has no network; fetch through a gate tool, or {_ELSEWHERE}"
_PRIVILEGE = ("non_root", "drop_capabilities", "no_new_privileges", "seccomp")
_REFUSED = {
    **dict.fromkeys(
        ("allow_hosts", "pin_hosts", "secrets", "host_network", "bandwidth"), _NO_NETWORK
    ),
    **dict.fromkeys(_PRIVILEGE, f"it is not applicable to wasm; leave it out, or {_ELSEWHERE}"),
    "devices": f"wasm has no devices; {_ELSEWHERE}",
    "cpus": f"wasm can't pace a program, though each has one thread; leave it out, or {_ELSEWHERE}",
    "disk_rate": f"wasm can't pace writes; leave it out, or {_ELSEWHERE}",
    "stack": f"wasm's stack has a fixed size; leave it out, or {_ELSEWHERE}",
    "python": f"wasm has a Python of its own; leave it out, or {_ELSEWHERE}",
    "preload": "wasm's Python is built ahead of need; leave it out",
    "explain": f"wasm can't see what WASI refuses; leave it out, or {_ELSEWHERE}",
}
_LIMITS = {
    "memory": "wasmtime+monitor",
    **dict.fromkeys(("processes", "disk"), "monitor"),
    **dict.fromkeys(("hide", "read_only", "deny_hosts"), "wasi"),
    "stack": "wasmtime",
    "noexec": "worker",
    **dict.fromkeys(_PRIVILEGE, "not applicable"),
}
if HAS_RLIMITS:
    _LIMITS["open_files"] = "rlimit"
else:
    _REFUSED["open_files"] = "Windows has no such limit; leave it out"
_SHAPING = (*_LIMITS, "workspace", "workspace_mode")
_NO_PATHS = Access(None, [], {}, [], [], [], [])


class WasmBlueprint(Blueprint):
    backend = "wasm"
    python = "python"

    def __init__(self, policy: Policy, access: Access, opened: path_rules.GrantedPaths) -> None:
        # A blueprint outlives the call, so it keeps no variable and no secret.
        self.policy = policy.replace(env={}, pass_env=())
        self.access, self.granted = access, opened
        self.enforced = {"files": "wasi", "network": "wasi"}
        self.enforced |= {name: how for name, how in _LIMITS.items() if getattr(policy, name)}
        self.cwd = access.workspace or ""
        self.has_host_paths = bool(access.grants)
        self.copies_files = bool(opened.files) or any(g.mode == "overlay" for g in access.grants)
        self.written_folders = list({p.host: 0 for p in opened.folders if p.mode == "write"})
        self.watched = access.watched

    def start(self, expected: str) -> Box:
        return box.start(self.policy, self.access, self.granted)

    def start_beside(self, other: Box) -> Box:
        return box.start(self.policy, self.access, self.granted, other)

    def vet(self, spec: Mapping[str, Any]) -> Callable[[], None] | None:
        kind = spec["kind"]
        if kind == "dial":
            raise Unavailable(f"expose: wasm has no network; {_ELSEWHERE}")
        if "terminal" in spec:
            raise Unavailable(f"pty: wasm has no terminals; leave it out, or {_ELSEWHERE}")
        if kind == "shell":
            raise Unavailable(
                'command: wasm has no shell; give a list such as ["tool.wasm", "-v"], run Python '
                f"code, or {_ELSEWHERE}"
            )
        if kind not in ("python", "argv"):
            raise Unavailable(f"language: wasm runs only Python and WASI commands; {_ELSEWHERE}")
        needs_python = kind == "python" or is_python(spec["argv"][0])
        pool = workers.pool()
        return pool.provide_python if needs_python and not pool.has_python else None

    def protected(self, path: str) -> bool:
        return self.access.protects(path)

    def describe(self) -> dict[str, list[str]]:
        how = {"read": "read-only", "write": "written directly", "overlay": "a copy"}
        own = ["/tmp", "the home folder", *["/workspace"] * (not self.cwd)]
        return {
            "preopened": [f"{place.inside} ({how[place.mode]})" for place in self.granted.folders],
            "copied in": [place.inside for place in self.granted.files],
            "empty and its own": own,
            "left out of the copy": [
                path
                for path in (*self.access.hidden, *self.access.withheld)
                if any(within(path, place.host) for place in self.granted.folders)
            ],
        }

    def retain(self) -> None:
        workers.hold(self)

    def retire(self) -> None:
        workers.let_go(self)


_sweep_once = functools.cache(sweep)
_cache: dict[object, WasmBlueprint] = {}


def prepare(policy: Policy, needs: Needs) -> WasmBlueprint:
    """The cached blueprint, for as long as the policy's isolation and the host stay the same."""
    installation.require()
    _sweep_once()
    for name, reason in _REFUSED.items():
        value = getattr(policy, name)
        if value and (name in policy.named or value != FIELDS[name].default):
            raise Unavailable(f"{name}: {reason}")
    has_paths = policy.workspace or policy.read or policy.write or policy.hide
    access = resolve_access(policy) if has_paths else _NO_PATHS
    opened = path_rules.plan(policy, access)
    key = tuple(getattr(policy, name) for name in _SHAPING), repr(access), opened, workers.pool()
    if (blueprint := _cache.get(key)) is None:
        if len(_cache) >= REMEMBERED:
            _cache.clear()
        blueprint = _cache.setdefault(key, WasmBlueprint(policy, access, opened))
    return blueprint


after_fork(_cache.clear)
