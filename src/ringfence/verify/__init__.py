"""Attack a sandbox and see that it holds. Only the public API is used, so any back end will do."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ringfence.errors import RingfenceError, SandboxError, Unavailable
from ringfence.policy import Policy
from ringfence.sandbox.sync import run_code
from ringfence.verify.host import VARIABLE
from ringfence.verify.table import PROBES, Probe
from ringfence.verify.trial import Failed, NotApplicable, Trial, Untested, describe

Status = Literal["passed", "failed", "untested", "not applicable"]

# Probes set these themselves. The user's values would starve the controls, or aim the probes'
# writes at the user's own workspace.
_SET_BY_PROBES = (
    *("workspace", "workspace_mode", "read_only", "noexec"),
    *("timeout", "cpu_time", "output", "overflow"),
    *("memory", "disk", "processes", "open_files", "stack", "cpus", "disk_rate"),
    *("allow_commands", "allow_imports", "restricted", "audit"),
)
_AT_ONCE = 4


@dataclass(frozen=True)
class Outcome:
    """What came of one probe."""

    name: str
    tries: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Report:
    """What came of all of them, and on which back end."""

    backend: str
    outcomes: list[Outcome]

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)


def verify(policy: Policy, probes: Sequence[Probe] | None = None) -> Report:
    """Run the probes against the wall that `policy` builds. Raises if nothing can run in it."""
    token = f"canary-{secrets.token_hex(8)}"
    # Before the first run, so that any process that ringfence starts could inherit it.
    os.environ[VARIABLE] = token
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        policy, backend = _baseline(policy)
        probes = _suited(probes, backend)
        together = [probe for probe in probes if not probe.alone]
        outcomes = list(threads.map(lambda probe: _try(probe, policy, token), together))
        outcomes += [_try(probe, policy, token) for probe in probes if probe.alone]
    finally:
        threads.shutdown(cancel_futures=True)
        del os.environ[VARIABLE]
    return Report(backend, outcomes)


def _baseline(policy: Policy) -> tuple[Policy, str]:
    """The policy that probes start from, and its back end."""
    defaults = Policy()
    reset = {name: getattr(defaults, name) for name in _SET_BY_PROBES}
    policy = policy.replace(**{k: v for k, v in reset.items() if getattr(policy, k) != v})
    first = run_code("pass", policy)
    if not first.ok:
        raise SandboxError(f"the probes need Python, which fails here: {describe(first)}")
    # Named, or `auto` could answer one probe's fields with another back end.
    return policy.replace(backend=first.backend), first.backend


def _suited(probes: Sequence[Probe] | None, backend: str) -> Sequence[Probe]:
    """The probes, or all that the back end has, in the forms that can run on it."""
    if backend != "wasm":
        return PROBES if probes is None else probes
    from ringfence.verify.wasm import table

    return [table.form_of(probe) for probe in (table.PROBES if probes is None else probes)]


def _try(probe: Probe, policy: Policy, token: str) -> Outcome:
    if probe.linux_only and sys.platform != "linux":
        return Outcome(probe.name, probe.tries, "not applicable", "only Linux has that")
    status: Status
    try:
        with tempfile.TemporaryDirectory(prefix="canary-") as name:
            folder = Path(name).resolve()
            folder.chmod(0o755)
            status, detail = "passed", probe.check(Trial(policy, folder, token))
    except Unavailable as why:
        status, detail = "not applicable", f"nothing runs with that field: {why}"
    except NotApplicable as why:
        status, detail = "not applicable", str(why)
    except Untested as why:
        status, detail = "untested", str(why)
    except (OSError, subprocess.TimeoutExpired) as error:
        status, detail = "untested", f"the probe couldn't be set up: {error}"
    except (Failed, RingfenceError) as why:
        status, detail = "failed", str(why)
    return Outcome(probe.name, probe.tries, status, detail)
