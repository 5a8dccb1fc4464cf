"""The program that `seatbelt` and `firecracker` run before their first sandbox on a host."""

import os
import sys
from typing import NoReturn

from ringfence.backends import admission
from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.verify import Outcome, verify
from ringfence.verify.table import PROBES

_FIRST = ("files.read",)  # With no wall at all, there is no need to try the rest.
_WALL = ("files.", "host.", "network.", "persistence.")
_LIMITS = tuple(f"limits.{name}" for name in "timeout cpu_time memory processes disk".split())


def main(backend: str) -> None:
    admission.on_trial = backend
    try:
        failures = _failures(_FIRST) or _failures(_WALL)
        if not failures:
            # On a busy host the monitor can miss a probe's short peak, so each gets a second try.
            failures = [again for each in _failures(_LIMITS) for again in _failures((each.name,))]
    except RingfenceError as error:
        _fail(str(error))
    if failures:
        _fail("; ".join(f"{each.name}: {each.detail}" for each in failures))
    print("passed")


def _failures(starts: tuple[str, ...]) -> list[Outcome]:
    """Of the probes whose names start so. One whose control fails has shown nothing, and counts."""
    policy = Policy(backend=admission.on_trial)
    probes = [probe for probe in PROBES if probe.name.startswith(starts) and not probe.alone]
    if policy.backend == "seatbelt":
        policy = policy.replace(non_root=os.geteuid() != 0)
        probes = [probe for probe in probes if not probe.linux_only]
    return [each for each in verify(policy, probes).outcomes if each.status != "passed"]


def _fail(why: str) -> NoReturn:
    sys.exit(" ".join(why.split()))
