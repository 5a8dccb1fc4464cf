"""The program that the `seatbelt` back end runs before its first sandbox on a Mac."""

import os
import sys
from typing import NoReturn

from ringfence.backends.seatbelt import admission
from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.verify import verify
from ringfence.verify.table import PROBES

# By how their names start, stage by stage. Those that measure a speed are left to `verify`.
_STAGES = (
    ("files.read",),
    ("files.", "host.", "network.", "persistence."),
    tuple(f"limits.{name}" for name in ("timeout", "cpu_time", "memory", "processes", "disk")),
)


def main() -> None:
    admission.on_trial = True
    policy = Policy(backend="seatbelt", non_root=os.geteuid() != 0)
    left = [probe for probe in PROBES if not (probe.linux_only or probe.alone)]
    for names in _STAGES:
        probes = [probe for probe in left if probe.name.startswith(names)]
        left = [probe for probe in left if probe not in probes]
        try:
            outcomes = verify(policy, probes).outcomes
        except RingfenceError as error:
            _fail(str(error))
        # A probe whose control fails has shown nothing, so that is no pass either.
        if failures := [f"{o.name}: {o.detail}" for o in outcomes if o.status != "passed"]:
            _fail("; ".join(failures))
    print("passed")


def _fail(why: str) -> NoReturn:
    sys.exit(" ".join(why.split()))
