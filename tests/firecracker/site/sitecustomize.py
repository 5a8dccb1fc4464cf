"""With this folder on PYTHONPATH, `firecracker` runs the stand-in, and has /dev/zero for KVM.

RINGFENCE_TEST_FIRECRACKER is a folder with a copy of `standin.py` under each program's name. Unless
RINGFENCE_TEST_PROBES is set, the admission is skipped: it takes some fifty emulated boots.
"""

import os

from ringfence.backends import admission, programs
from ringfence.backends.vm.firecracker import host
from ringfence.sandbox import connection

programs.FOLDERS = [os.environ.get("RINGFENCE_TEST_FIRECRACKER", "")]
host.kvm = lambda: "/dev/zero"
# An emulated boot is slow.
host.PROBING_TIME *= 4
connection.START_TIME *= 5
if not os.environ.get("RINGFENCE_TEST_PROBES"):
    admission.on_trial = "firecracker"
