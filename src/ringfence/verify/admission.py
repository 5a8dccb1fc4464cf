"""The program that the `seatbelt` back end runs before its first sandbox on a Mac."""

import os
import sys

from ringfence.backends.seatbelt import admission
from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.verify import verify
from ringfence.verify.table import PROBES

# Each must pass; one whose control fails has shown nothing. Those that measure a speed are left
# to `ringfence verify`.
_GROUPS = ("files.", "host.", "network.", "persistence.")
_LIMITS = ("timeout", "cpu_time", "memory", "disk", "processes", "open_files")
REQUIRED = [
    probe
    for probe in PROBES
    if not probe.linux_only
    and (probe.name.startswith(_GROUPS) or probe.name.removeprefix("limits.") in _LIMITS)
]


def main() -> None:
    admission.on_trial = True
    try:
        report = verify(Policy(backend="seatbelt", non_root=os.geteuid() != 0), REQUIRED)
    except RingfenceError as error:
        sys.exit(" ".join(str(error).split()))
    if failures := [f"{o.name}: {o.detail}" for o in report.outcomes if o.status != "passed"]:
        sys.exit(" ".join("; ".join(failures).split()))
    print("passed")
