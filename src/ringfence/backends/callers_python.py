"""Which Python a sandbox gets when its policy names none."""

import functools
import os
import sys

from ringfence.errors import PolicyError

_SHIM_TIME = 30  # seconds


@functools.cache
def callers_python() -> str:
    """This interpreter, unless it exists only to hold the `ringfence` command."""
    if not _is_a_tool():
        return sys.executable
    ours = os.path.realpath(os.path.dirname(sys.executable))
    # A relative entry would let the current folder choose a program for the host to run.
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if os.path.realpath(folder) != ours:
            for path in (os.path.join(folder, "python"), os.path.join(folder, "python3")):
                if os.path.isfile(path) and os.access(path, os.X_OK) and (found := _behind(path)):
                    return found
    return os.path.realpath(sys.executable)  # Without the tool's packages.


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
