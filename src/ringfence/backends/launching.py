"""Where ringfence's own code is, and the command that starts a guest or a shim from it."""

import os
import sys

from ringfence import guest

PACKAGE = os.path.realpath(os.path.dirname(os.path.dirname(guest.__file__)))
MOUNTED_PACKAGE = "/.ringfence/lib/ringfence"
"""Where a sandbox with mounts of its own finds it."""


def script(package: str = PACKAGE) -> str:
    """The path of `guest/entry.py`, whose first argument names the module to run."""
    return f"{package}/guest/entry.py"


def command(module: str) -> list[str]:
    """For a shim, which stays outside the sandbox: the caller's Python, without its packages."""
    return [sys.executable, "-I", "-S", script(), module]
