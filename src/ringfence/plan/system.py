"""The parts of the host that every sandbox gets: its programs, and their settings."""

import glob
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from ringfence.errors import PolicyError
from ringfence.paths import within

PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# Container images keep their own application here, often with its secrets.
NOT_PROGRAMS = ("/usr/src/app",)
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


class Interpreter(NamedTuple):
    """A Python, as it describes itself when started with a clean environment."""

    executable: str
    prefixes: list[str]
    packages: list[str]
    user_site: str | None
    mapped: tuple[str, ...] = ()  # those of `packages` that are one package, not a folder of them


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
