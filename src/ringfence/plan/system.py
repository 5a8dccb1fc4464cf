"""What every sandbox gets from the host: its programs and settings, a Python, and variables.

No variable comes from the caller's environment.
"""

import contextlib
import functools
import glob
import math
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from ringfence.errors import PolicyError
from ringfence.paths import within
from ringfence.policy import Policy

PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# Container images keep their own application here, often with its secrets.
NOT_PROGRAMS = ("/usr/src/app",)
# A sandbox has its own of these, so no path of the host's can be granted there.
OWN_FOLDERS = ("/proc", "/dev", "/.ringfence")
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")

# What programs need from /etc. The rest of it describes the host, and may hold passwords.
_SETTINGS = (
    "alternatives ca-certificates crypto-policies debian_version fonts groff ImageMagick-* inputrc "
    "java java-* ld.so.cache ld.so.conf locale.alias localtime lsb-release magic manpath.config "
    "maven/m2.conf maven/logging mime.types mono os-release papersize perl pki/ca-trust pki/java "
    "pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf protocols python3* R services shells "
    "ssl/cert.pem ssl/certs ssl/openssl.cnf ssl/ca-bundle.pem terminfo texmf timezone vim"
).split()
_GPUS = ("/dev/nvidia*", "/dev/dri", "/dev/kfd", "/dev/dxg")

# Root's files in these must not become the sandbox user's through an id mapping.
_SYSTEM = (*PROGRAMS, "/etc", "/boot", "/sys")
_SYSTEM_TOPS = ("/var", "/run", "/var/lib", "/var/log")
_USERS_OWN = ("/usr/src", "/usr/local/src")

_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS RAYON_NUM_THREADS "
    "POLARS_MAX_THREADS GOMAXPROCS"
).split()

PYTHON = {
    "LANG": "C.UTF-8",
    # Output that sits in a buffer would be lost to a kill.
    "PYTHONUNBUFFERED": "1",
}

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


class Identity(NamedTuple):
    """The sandbox's user."""

    name: str
    inside: tuple[int, int]
    switch: tuple[int, int] | None  # the real ids that a root caller gives up root for
    is_root: bool  # the kernel still sees root


class Interpreter(NamedTuple):
    """A Python, as it describes itself when started with a clean environment."""

    executable: str
    prefixes: list[str]
    packages: list[str]
    user_site: str | None
    mapped: tuple[str, ...] = ()  # those of `packages` that are one package, not a folder of them


class Runtime(Protocol):
    """What knows the sandbox's Python, such as a fork server."""

    python: Interpreter


def is_system(path: str) -> bool:
    if any(within(path, folder) for folder in _USERS_OWN):
        return False
    return path in _SYSTEM_TOPS or any(within(path, folder) for folder in _SYSTEM)


def settings() -> Iterator[str]:
    for name in _SETTINGS:
        paths = sorted(glob.glob(f"/etc/{name}")) if "*" in name else [f"/etc/{name}"]
        yield from filter(os.path.exists, paths)


def devices(wanted: tuple[str, ...]) -> list[str]:
    found = []
    for name in wanted:
        paths = [path for each in _GPUS for path in glob.glob(each)] if name == "gpu" else [name]
        if not paths or not os.path.exists(paths[0]):
            raise PolicyError(f"devices: this host has no {name!r}; remove it from devices")
        for path in paths:
            found += sorted(glob.glob(f"{path}/*")) if os.path.isdir(path) else [path]
    return [path for path in found if not os.path.isdir(path)]


def deno_program() -> str:
    """The real path of the program that the `deno` extra installed, or "" if there is none."""
    # Every sandbox asks, and a script of the caller's named deno.py must not be run by that.
    if not ((found := find_spec("deno")) and found.submodule_search_locations):
        return ""
    try:
        from deno import find_deno_bin

        return os.path.realpath(str(find_deno_bin()))
    except (ImportError, FileNotFoundError):
        return ""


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
