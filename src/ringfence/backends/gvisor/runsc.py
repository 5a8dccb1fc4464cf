"""Puts a layout in runsc's words: its command line, and the bundle's config.json."""

from __future__ import annotations

import functools
import json
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ringfence.backends import host
from ringfence.backends.gvisor.shim import ROOT, SEED
from ringfence.errors import Unavailable
from ringfence.guest import HOSTNAME
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within

SEED_POINT = "/.ringfence/seed"
# The guest's, on gVisor's kernel, until it has set the sandbox up.
_CAPABILITIES = "SYS_ADMIN NET_ADMIN NET_BIND_SERVICE SETPCAP CHOWN FOWNER"
_STORAGE = ("scratch", "overlay", "workdir", "bind")
_MOST_FILES = 1 << 20
_UNLIMITED = 2**64 - 1


@functools.cache
def _ask(program: str, question: str) -> bytes:
    try:
        said = subprocess.run([program, question], capture_output=True, env={}, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"backend: {program} doesn't run ({error}); install it again") from None
    return said.stdout + said.stderr


def released(program: str) -> int | None:
    """Its date, as in 20221219, if it has one."""
    found = re.search(rb"20\d{6}", _ask(program, "--version"))
    return int(found[0]) if found else None


def platform(program: str) -> str:
    return "systrap" if b"systrap" in _ask(program, "flags") else "ptrace"


def command(program: str, *, shares_root: bool = False) -> list[str]:
    known = _ask(program, "flags")
    # Newer ones would put an overlay of their own on the root, and give the kernel its files.
    newer = {"overlay2": "none", "directfs": "false"}
    return [
        "runsc",
        "--root=/tmp/state",
        "--rootless",
        f"--platform={platform(program)}",
        "--network=none",
        "--ignore-cgroups",  # It is in ours from its first instruction.
        *(f"--{name}={to}" for name, to in newer.items() if f"-{name}".encode() in known),
        *["--file-access=shared"] * shares_root,
        *("run", "--bundle=/", "sandbox"),
    ]


def config(
    argv: list[str],
    env: dict[str, str],
    stack: int | None,
    mounts: Iterable[Mount],
    changing: Collection[str],
    *,
    read_only: bool,
    seeds: bool,
) -> bytes:
    """`changing` are the targets that something else may write, so gVisor mustn't cache them."""
    own = list(_own_mounts(mounts, changing))
    hints: dict[str, str] = {}
    for number, step in enumerate(own):
        if step.target not in changing:
            hint = {"source": ROOT + step.target, "type": "bind", "share": "container"}
            hints |= {f"dev.gvisor.spec.mount.m{number}.{key}": hint[key] for key in hint}
    size = max(stack, 1 << 20) if stack else _UNLIMITED
    held = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    spec = {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": ROOT, "readonly": read_only},
        "process": {
            "args": argv,
            "env": [f"{name}={value}" for name, value in env.items()],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), held),
            "noNewPrivileges": True,
            "rlimits": [
                {"type": "RLIMIT_STACK", "soft": size, "hard": _UNLIMITED},
                {"type": "RLIMIT_NOFILE", "soft": _MOST_FILES, "hard": _MOST_FILES},
            ],
        },
        "mounts": [
            *(_bind(ROOT + s.target, s.target, s.writable, s.noexec) for s in own),
            *[_bind(SEED, SEED_POINT, True, True)] * seeds,
        ],
        "annotations": hints,
        "linux": {},
    }
    return json.dumps(spec, ensure_ascii=False).encode(errors="surrogateescape")


def _own_mounts(mounts: Iterable[Mount], changing: Collection[str]) -> Iterator[Mount]:
    """Those that gVisor must know of. To it the rest are plain folders, which the host guards."""
    known: list[str] = []
    for step in mounts:
        if step.kind in _STORAGE and not step.target.startswith(f"{STAGE}/"):
            is_inner = any(within(step.target, outer) for outer in known)
            needed = step.kind != "bind" or step.writable or step.target in changing or is_inner
            if needed:
                known.append(step.target)
                yield step


def _bind(source: str, target: str, writable: bool, noexec: bool) -> dict[str, Any]:
    options = ["rbind", "rw" if writable else "ro", *["noexec"] * noexec]
    return {"destination": target, "type": "bind", "source": source, "options": options}


def advice(problem: str) -> str:
    """The fix, when runsc can't start an empty sandbox."""
    if "ptrace" in problem:
        return "gVisor traces its own children; allow that:\nsudo sysctl kernel.yama.ptrace_scope=1"
    if "runsc: " in problem and "not permitted" not in problem:
        return "Install a static runsc, of December 2022 or later:\nsudo apt install runsc"
    return host.namespace_fix(in_full=True)
