"""The probes that `seatbelt` and `firecracker` must pass before their first sandbox on a host.

`backends.admission` runs `main` in a new process, and reads "passed" or the failures from it.
"""

import os
import sys
from typing import NoReturn

from ringfence.backends import admission
from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.verify import Outcome, verify
from ringfence.verify.table import PROBES

_FIRST = ("files.read",)  # With no isolation at all, there is no need to try the rest.
CONFINEMENT = ("files.", "host.", "network.", "persistence.")
LIMITS = tuple(f"limits.{name}" for name in "timeout cpu_time memory processes disk".split())


def main(backend: str) -> None:
    admission.on_trial = backend
    try:
        failures = _failures(_FIRST) or _failures(CONFINEMENT)
        if not failures:
            # On a busy host the monitor can miss a probe's short peak, so each gets a second try.
            failures = [again for each in _failures(LIMITS) for again in _failures((each.name,))]
    except RingfenceError as error:
        _fail(str(error))
    if failures:
        _fail("; ".join(f"{each.name}: {each.detail}" for each in failures))
    print("passed")


def _failures(starts: tuple[str, ...]) -> list[Outcome]:
    """Run the probes with these prefixes. An untested probe has shown nothing, so it fails too."""
    policy = Policy(backend=admission.on_trial)
    probes = [probe for probe in PROBES if probe.name.startswith(starts) and not probe.alone]
    if policy.backend == "seatbelt":
        policy = policy.replace(non_root=os.geteuid() != 0)
        probes = [probe for probe in probes if not probe.linux_only]
    return [each for each in verify(policy, probes).outcomes if each.status != "passed"]


def _fail(why: str) -> NoReturn:
    sys.exit(" ".join(why.split()))
