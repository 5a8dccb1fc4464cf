"""Where our own code is, and how a module of `launcher` is started."""

import os
import sys

from ringfence import guest

PACKAGE = os.path.realpath(os.path.dirname(os.path.dirname(guest.__file__)))
MOUNTED_PACKAGE = "/.ringfence/lib/ringfence"
"""Where a sandbox with mounts of its own finds it."""


def script(package: str = PACKAGE) -> str:
    """Its first argument names the module."""
    return f"{package}/guest/entry.py"


def command(module: str) -> list[str]:
    """For one that stays outside the sandbox, on the caller's Python with nothing installed."""
    return [sys.executable, "-I", "-S", script(), module]
