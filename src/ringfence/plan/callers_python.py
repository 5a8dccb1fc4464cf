"""Which Python a sandbox gets when its policy names none."""

import contextlib
import functools
import os
import sys

from ringfence.errors import PolicyError
from ringfence.paths import within

_SHIM_TIME = 30  # seconds
_TOO_OLD = (
    "python2",
    "python2.7",
    "python3.5",
    "python3.6",
    "python3.6m",
    "python3.7",
    "python3.8",
)


@functools.cache
def callers_python() -> str:
    """This interpreter, unless it exists only to hold the `ringfence` command."""
    if not _is_a_tool():
        return sys.executable
    ours = os.path.realpath(os.path.dirname(sys.executable))
    # A relative entry would let the current folder choose a program for the host to run.
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if os.path.realpath(folder) != ours and not _is_the_projects(folder):
            for path in (os.path.join(folder, "python"), os.path.join(folder, "python3")):
                found = os.path.isfile(path) and os.access(path, os.X_OK) and _behind(path)
                if found and not os.path.realpath(found).endswith(_TOO_OLD):
                    return found
    return os.path.realpath(sys.executable)  # Without the tool's packages.


def tools_own() -> list[str]:
    """What the host runs the command from, where that isn't the Python that it lends."""
    return [sys.prefix, sys.executable, os.path.dirname(os.__file__)] if _is_a_tool() else []


def _is_the_projects(folder: str) -> bool:
    """Such as node_modules/.bin, where a sandbox could leave a `python` for the host to run."""
    prefix, real = os.path.dirname(os.path.normpath(folder)), os.path.realpath(folder)
    activated = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")
    if prefix not in activated and os.path.basename(prefix) not in (".venv", "venv"):
        with contextlib.suppress(FileNotFoundError):
            here = os.getcwd()
            is_project = here != "/" and not within(os.path.realpath(os.path.expanduser("~")), here)
            return is_project and (within(folder, here) or within(real, here))
    return False


def _is_a_tool() -> bool:
    command = sys.argv[0] if sys.argv else ""
    if os.path.basename(command) != "ringfence" or sys.prefix == sys.base_prefix:
        return False
    if os.environ.get("VIRTUAL_ENV") == sys.prefix:  # Activated, so it is the user's own.
        return False
    # pipx and uv leave a receipt, uvx works in uv's cache, and by hand one makes a link.
    marks = ("pipx_metadata.json", "uv-receipt.toml", "../../CACHEDIR.TAG")
    return os.path.islink(command) or any(os.path.exists(f"{sys.prefix}/{m}") for m in marks)


def _behind(path: str) -> str:
    """The interpreter that a version manager's shim stands for, or "" if it has none."""
    if os.path.basename(os.path.dirname(path)) != "shims":
        return os.path.normpath(path)
    import subprocess

    try:
        # Not in the current folder, where a sandbox may have written the manager's settings.
        done = subprocess.run(
            [path, "-I", "-S", "-c", "import sys; print(sys.executable)"],
            cwd="/",
            env={**os.environ, "PWD": "/"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SHIM_TIME,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PolicyError(f"python: can't run {path} ({error}); name one with --python") from None
    return "" if done.returncode else os.fsdecode(done.stdout).strip().rpartition("\n")[2]
