"""What ringfence is measured against. Each call captures output and raises if it fails."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]

# The peers get a timeout where their docs show one, since ringfence has one too. nono-py is
# several times faster without it, so that is reported as well.
UNTIMED = "nono-py with no timeout"


def bare(command: list[str]) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def bare_python(code: str) -> None:
    """The interpreter that ringfence runs by default, with no sandbox."""
    bare([sys.executable, "-c", code])


def sandboxes(command: list[str]) -> dict[str, Callable[[], None]]:
    """The peers that work on this host, with their set-up done outside the timed call."""
    working = {}
    for name, prepare in (
        ("bubblewrap", _bubblewrap),
        ("sandlock", _sandlock),
        ("nono-py", partial(_nono, timeout=60.0)),
        (UNTIMED, partial(_nono, timeout=None)),
    ):
        try:
            call = prepare(command)
            call()
        except Exception as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
        else:
            working[name] = call
    return working


def _bubblewrap(command: list[str]) -> Callable[[], None]:
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    for path in SYSTEM:
        linked = os.path.islink(path)
        argv += ["--symlink", os.readlink(path), path] if linked else ["--ro-bind", path, path]
    argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return partial(bare, [*argv, *command])


def _sandlock(command: list[str]) -> Callable[[], None]:
    import sandlock

    sandbox = sandlock.Sandbox(fs_readable=[*SYSTEM, "/proc", "/dev"], fs_writable=["/tmp"])

    def call() -> None:
        result = sandbox.run(command, timeout=60)
        if not result.success:
            raise RuntimeError(result)

    return call


def _nono(command: list[str], timeout: float | None) -> Callable[[], None]:
    import nono_py

    capabilities = nono_py.CapabilitySet()
    for path in SYSTEM:
        capabilities.allow_path(path, nono_py.AccessMode.READ)
    capabilities.allow_path("/tmp", nono_py.AccessMode.READ_WRITE)
    capabilities.block_network()

    def call() -> None:
        result = nono_py.sandboxed_exec(capabilities, command, cwd="/tmp", timeout_secs=timeout)
        if result.exit_code != 0:
            raise RuntimeError(result.stderr)

    return call
