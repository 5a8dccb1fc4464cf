"""The variables that every program in a sandbox starts with. None comes from the caller."""

import math
import os

from ringfence.policy import Policy

_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS RAYON_NUM_THREADS "
    "POLARS_MAX_THREADS GOMAXPROCS"
).split()

PYTHON = {
    "LANG": "C.UTF-8",
    # Output that sits in a buffer would be lost to a kill.
    "PYTHONUNBUFFERED": "1",
}


def thread_counts(policy: Policy) -> dict[str, str]:
    """Libraries start a thread for each core, which on a large host is more than `processes`."""
    count = os.cpu_count() or 1
    if policy.processes is not None:
        count = min(count, max(1, policy.processes // 8))
    if policy.cpus is not None:
        count = min(count, math.ceil(policy.cpus))
    return dict.fromkeys(_THREAD_COUNTS, str(count))


def variables(
    policy: Policy, *, user: str, home: str, temp: str, path: list[str]
) -> dict[str, str]:
    return {
        **PYTHON,
        **thread_counts(policy),
        # Caches would show up among the workspace's changes.
        "PYTHONDONTWRITEBYTECODE": "1",
        # The system's Python is read-only here, so pip installs beneath HOME and breaks nothing.
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PATH": ":".join(dict.fromkeys(path)),
        "HOME": home,
        "TMPDIR": temp,
        "USER": user,
        "LOGNAME": user,
        "SHELL": shell(),
    }


def for_pip(packages: list[str]) -> dict[str, str]:
    """Before Python 3.11, pip's default reader of metadata stops at a withheld direct_url.json."""
    is_old = any(path.endswith(("/python3.9", "/python3.10")) for path in packages)
    return {"_PIP_USE_IMPORTLIB_METADATA": "1"} if is_old else {}


def caches(temp: str) -> dict[str, str]:
    """For a sandbox whose home is the caller's own, where the usual folders are hidden."""
    return {"XDG_CACHE_HOME": f"{temp}/.cache", "npm_config_cache": f"{temp}/.npm"}


def shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def runner(*command: str) -> str:
    """A script that runs `command`, with its own arguments added."""
    import shlex  # Most sandboxes have no such script.

    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
