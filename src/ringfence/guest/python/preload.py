"""Readies the interpreter that every job is forked from."""

from __future__ import annotations

import os
import resource
import site
import sys
from typing import Any

# Each of these saves a script more in import time than it adds to every fork.
COMMON = (
    "bisect collections copy datetime functools heapq itertools json math operator random re "
    "string typing"
)


def match_stack(size: int) -> None:
    """Set RLIMIT_STACK, and execute this program again if that changed it.

    The address space and threads' stacks are laid out by the limit that holds at exec.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = hard if size < 0 or 0 <= hard < size else size
    if size != soft and not 0 <= size < 1 << 20:
        resource.setrlimit(resource.RLIMIT_STACK, (size, hard))
        os.execv(sys.executable, [sys.executable, *sys.argv])


def import_common() -> None:
    for name in COMMON.split():
        __import__(name)


def import_modules(preload: list[str]) -> str:
    """Import the common ones and `preload`. Returns what went wrong, or ""."""
    import_common()
    for name in preload:
        try:
            __import__(name)
        except BaseException as error:
            return f"{name}: {type(error).__name__}: {error}"
    sys.dont_write_bytecode = True
    return ""


def silence() -> None:
    """Point the three standard streams at /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.close(null)


def describe() -> dict[str, Any]:
    """The fields of `plan.system.Interpreter`."""
    mapped = []
    for name, module in list(sys.modules.items()):
        # setuptools' editable installs are import hooks, with no entry in sys.path.
        if name.startswith("__editable__"):
            for path in getattr(module, "MAPPING", {}).values():
                mapped.append(path if os.path.isdir(path) else f"{path}.py")
    return {
        "executable": sys.executable,
        "prefixes": [sys.prefix, sys.base_prefix, sys.base_exec_prefix],
        "packages": [*filter(None, sys.path), *mapped],
        "mapped": tuple(mapped),
        "user_site": site.ENABLE_USER_SITE and site.getusersitepackages(),
    }
