"""How Deno is started: its flags, its variables, and the code that runs ahead of the user's."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ringfence.errors import PolicyError
from ringfence.languages.deno.permissions import Permissions
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import DenoJob

FEWEST_THREADS = 16
OUT_OF_MEMORY = (b"Fatal JavaScript out of memory", b"Fatal process out of memory")
_HEAP_SHARE = 0.8  # of `memory`, so that V8 collects its garbage before the kernel has to kill
_AMPLE_STACK = 2 << 20  # With less, V8 would run off its end before it raised a RangeError.
_VARIABLES = {
    "DENO_NO_UPDATE_CHECK": "1",
    "DENO_NO_PACKAGE_JSON": "1",
    "DENO_DISABLE_NODE_SHIM": "1",
    "DENO_EMIT_CACHE_MODE": "disable",
    "DENO_EXTRA_STDIO_FDS": "10,11",  # as in `wire`
}
# Each hands Deno's decisions, or its command line, to something else.
_OVERRIDING = ("DENO_PERMISSION_BROKER_PATH", "DENO_UNSTABLE_CONTROL_SOCK")
# Node's own modules, which code written for it imports without "node:".
_BUILT_IN = (
    "assert assert/strict async_hooks buffer child_process console crypto dgram dns dns/promises "
    "events fs fs/promises http http2 https module net os path path/posix perf_hooks process "
    "querystring readline readline/promises stream stream/promises stream/web string_decoder "
    "timers timers/promises tls tty url util v8 vm worker_threads zlib"
).split()


def check(policy: Policy, env: Mapping[str, str]) -> None:
    if policy.processes is not None and policy.processes < FEWEST_THREADS:
        raise PolicyError(
            f"processes: JavaScript and TypeScript run on Deno, whose threads need more than "
            f"{policy.processes}; raise `processes` to {FEWEST_THREADS} or more"
        )
    for name in _OVERRIDING:
        if name in env:
            raise PolicyError(f"env: {name} would override Deno's permissions; remove it")


def complete(
    spec: DenoJob, program: str, policy: Policy, permissions: Permissions, *, tools: bool
) -> None:
    """Add to `spec` what `guest.deno` needs besides the code."""
    flags = ["--quiet", "--no-prompt", "--no-lock", "--no-code-cache"]
    engine = ["--max-semi-space-size=8"]
    if policy.memory is not None:
        engine.append(f"--max-old-space-size={max(16, int(policy.memory * _HEAP_SHARE) >> 20)}")
    if policy.stack is not None and policy.stack < _AMPLE_STACK:
        engine.append(f"--stack-size={policy.stack // 2 >> 10}")
    settings = {"tools": tools, "namesStdin": b"/dev/stdin" in spec["source"]}
    spec["argv"] = [program, "run", *flags, f"--v8-flags={','.join(engine)}"]
    spec["env"] = {"NO_COLOR": "1", **spec["env"], **_VARIABLES}
    spec["permissions"] = permissions
    spec["imports"] = {name: f"node:{name}" for name in _BUILT_IN}
    spec["preload"] = f"const settings = {json.dumps(settings)}; {source('prelude.js')}"
    spec["writes_home"] = not policy.read_only
    spec["writes_workspace"] = not policy.read_only and not (
        policy.workspace and policy.workspace_mode == "read"
    )
    spec["tools"] = tools


@functools.cache
def source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        return file.read()
