"""`ringfence verify`: runs probes, which try from inside a sandbox what its policy forbids.

A probe first runs a *control*, the same action under a policy that allows it, and then checks for
the specific refusal. Probes run in the caller and use only the public API, so they suit any back
end. `table.py` lists them, and `trial.py` has what they run programs with.
"""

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
    """One probe's result. `detail` says what stopped the attempt, or what went wrong."""

    name: str
    tries: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Report:
    """The outcomes of all probes, and the back end that they ran on."""

    backend: str
    outcomes: list[Outcome]

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)


def verify(policy: Policy, probes: Sequence[Probe] | None = None) -> Report:
    """Run the probes in sandboxes made from `policy`. Raises if Python can't run in one."""
    token = f"canary-{secrets.token_hex(8)}"
    # Before the first run, so that any process that ringfence starts could inherit it.
    os.environ[VARIABLE] = token
    # Not `loop.ThreadPool`: after Ctrl-C, the waiting probes must be dropped and the running ones
    # joined, so that they remove their canaries.
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        policy, backend = _baseline(policy)
        probes = _forms_for(probes, backend)
        together = [probe for probe in probes if not probe.alone]
        outcomes = list(threads.map(lambda probe: _run_probe(probe, policy, token), together))
        outcomes += [_run_probe(probe, policy, token) for probe in probes if probe.alone]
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
    # The back end is named, or `auto` could answer one probe's fields with another back end.
    return policy.replace(backend=first.backend), first.backend


def _forms_for(probes: Sequence[Probe] | None, backend: str) -> Sequence[Probe]:
    """The probes, or all that the back end has, in the forms that can run on it."""
    if backend != "wasm":
        return PROBES if probes is None else probes
    from ringfence.verify.wasm import table

    return [table.form_of(probe) for probe in (table.PROBES if probes is None else probes)]


def _run_probe(probe: Probe, policy: Policy, token: str) -> Outcome:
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
