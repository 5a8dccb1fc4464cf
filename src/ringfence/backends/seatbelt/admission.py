"""Nothing runs on a Mac until the confinement probes have passed there.

Apple doesn't document the profile language, and changes it between releases.
"""

import os

from ringfence.backends import admission

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
PROBING_TIME = 300  # seconds

_VERSION_FILE = "/System/Library/CoreServices/SystemVersion.plist"


def problem() -> str:
    """Why nothing may run, or ""."""
    if not os.access(SANDBOX_EXEC, os.X_OK):
        return f"{SANDBOX_EXEC} is missing; use a Linux VM"
    files = _VERSION_FILE, os.path.dirname(__file__)
    if failure := admission.failure("seatbelt", PROBING_TIME, files):
        return (
            f"the confinement probes did not pass on this Mac ({failure}); "
            "please report that, and use a Linux VM meanwhile"
        )
    return ""
