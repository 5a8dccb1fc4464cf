"""Writes runsc's command line and the OCI bundle's config.json, in the caller."""

from __future__ import annotations

import functools
import json
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, TypedDict

from ringfence.backends import host
from ringfence.backends.gvisor.shim import ROOT, SEED
from ringfence.errors import Unavailable
from ringfence.guest import HOSTNAME
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import within

OLDEST_RELEASE = 20230227
"""Before it, gVisor's `statx` refuses AT_NO_AUTOMOUNT, which coreutils 9.1 passes."""
SEED_POINT = "/.ringfence/seed"
"""A writable mount of a read-only workspace, which the guest opens and then detaches."""
# The guest holds these, on gVisor's kernel, until it has set the sandbox up.
_CAPABILITIES = "SYS_ADMIN NET_ADMIN NET_BIND_SERVICE SETPCAP CHOWN FOWNER"
_STORAGE = ("scratch", "overlay", "workdir", "bind")
_UPGRADE = (
    f"Install a static runsc, of release {OLDEST_RELEASE} or later: Debian 13's, or gVisor's own "
    "from https://gvisor.dev/docs/user_guide/install/"
)
_MOST_FILES = 1 << 20
_UNLIMITED = 2**64 - 1


# The parts of the OCI runtime specification that are used.


class _User(TypedDict):
    uid: int
    gid: int


class _Rlimit(TypedDict):
    type: str
    soft: int
    hard: int


class _Process(TypedDict):
    args: list[str]
    env: list[str]
    cwd: str
    user: _User
    capabilities: dict[str, list[str]]
    noNewPrivileges: bool
    rlimits: list[_Rlimit]


class _Root(TypedDict):
    path: str
    readonly: bool


class _Bind(TypedDict):
    destination: str
    type: Literal["bind"]
    source: str
    options: list[str]


class _Config(TypedDict):
    ociVersion: str
    hostname: str
    root: _Root
    process: _Process
    mounts: list[_Bind]
    linux: dict[str, object]


@functools.cache
def _ask(program: str, question: str) -> bytes:
    try:
        said = subprocess.run([program, question], capture_output=True, env={}, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"backend: {program} doesn't run ({error}); install it again") from None
    return said.stdout + said.stderr


def require_release(program: str) -> None:
    """Raise `Unavailable` if runsc is too old. A build whose version has no date is accepted."""
    found = re.search(rb"20\d{6}", _ask(program, "--version"))
    if found and int(found[0]) < OLDEST_RELEASE:
        raise Unavailable(
            f"backend: {program} is release {int(found[0])}, on which `ls -l` and `stat` fail; "
            f"install release {OLDEST_RELEASE} or later, such as Debian 13's or gVisor's own"
        )


def platform(program: str) -> str:
    return "systrap" if b"systrap" in _ask(program, "flags") else "ptrace"


def command(program: str, *, shares_root: bool, shares_mounts: bool) -> list[str]:
    """The flags say whether something outside may write the root, or any of the other mounts.

    gVisor caches only what is not shared. Its per-mount hints can't say which mounts those are:
    from release 20230517 a hint also puts an overlay on the mount, which keeps writes inside.
    """
    known = _ask(program, "flags")
    # By default runsc would put an overlay on the root, and let its kernel open host files.
    newer = {"overlay2": "none", "directfs": "false"}
    return [
        "runsc",
        "--root=/tmp/state",
        "--rootless",
        f"--platform={platform(program)}",
        "--network=none",
        "--ignore-cgroups",  # The shim puts runsc in the box's cgroups.
        *(f"--{name}={to}" for name, to in newer.items() if f"-{name}".encode() in known),
        *["--file-access=shared"] * shares_root,
        f"--file-access-mounts={'shared' if shares_mounts else 'exclusive'}",
        *("run", "--bundle=/", "sandbox"),
    ]


def config(
    argv: list[str],
    env: dict[str, str],
    stack: int | None,
    mounts: Iterable[Mount],
    *,
    read_only: bool,
    seeds: bool,
) -> bytes:
    size = max(stack, 1 << 20) if stack else _UNLIMITED
    held = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    spec: _Config = {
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
            *(_bind(ROOT + s.target, s.target, s.writable, s.noexec) for s in mounts),
            *[_bind(SEED, SEED_POINT, True, True)] * seeds,
        ],
        "linux": {},
    }
    return json.dumps(spec, ensure_ascii=False).encode(errors="surrogateescape")


def own_mounts(mounts: Iterable[Mount], changing: Collection[str]) -> Iterator[Mount]:
    """The mounts that gVisor is told of. It sees the rest as folders of the root.

    `changing` are the targets that something outside may write. The host's kernel enforces every
    mount's flags, whether gVisor knows of the mount or not.
    """
    known: list[str] = []
    for step in mounts:
        if step.kind in _STORAGE and not step.target.startswith(f"{STAGE}/"):
            is_inner = any(within(step.target, outer) for outer in known)
            needed = step.kind != "bind" or step.writable or step.target in changing or is_inner
            if needed:
                known.append(step.target)
                yield step


def _bind(source: str, target: str, writable: bool, noexec: bool) -> _Bind:
    options = ["rbind", "rw" if writable else "ro", *["noexec"] * noexec]
    return {"destination": target, "type": "bind", "source": source, "options": options}


def advice(problem: str) -> str:
    """What to do when runsc can't start an empty sandbox."""
    if "ptrace" in problem:
        return "gVisor traces its own children; allow that:\nsudo sysctl kernel.yama.ptrace_scope=1"
    if "is release" in problem or ("runsc: " in problem and "not permitted" not in problem):
        return _UPGRADE
    return host.namespace_fix(in_full=True)
