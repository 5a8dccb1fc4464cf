"""What a sandbox's root holds beside the policy's own paths, as steps of a plan."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence import guest
from ringfence.backends.host import Identity
from ringfence.guest import HOSTNAME
from ringfence.linux.listeners import RESOLVER
from ringfence.linux.mounts import Mount
from ringfence.paths import within
from ringfence.plan import environment, system
from ringfence.plan.network_config import NetworkConfig
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.image_root import ImageRoot

OURS = "/.ringfence"
OUR_PROGRAMS = "/.ringfence/bin"
OUR_MODULES = "/.ringfence/python"
TRUSTED = "/.ringfence/certificates.pem"
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
}


def hosts_programs(user: Identity, home: str, python: str) -> Iterator[Mount]:
    for path in (*system.PROGRAMS, *system.settings()):
        real = os.path.realpath(path)
        if real != path and any(within(real, top) for top in system.PROGRAMS):
            yield Mount("link", path, real)
        elif os.path.isdir(real):
            yield Mount("bind", path, real, identity=identity(real))
        elif os.path.isfile(real) and os.stat(real).st_mode & stat.S_IROTH:
            yield Mount("copy", path, real, folder=False, identity=identity(real))
    for path, text in accounts(user, home).items():
        yield Mount("text", path, text, folder=False)
    beside = os.path.join(os.path.dirname(python), "python")
    if not (os.path.exists(beside) and os.path.samefile(beside, python)):
        yield Mount("link", f"{OUR_PROGRAMS}/python", python)
        yield Mount("link", f"{OUR_PROGRAMS}/python3", python)


def images_programs(inside: ImageRoot, user: Identity, home: str) -> Iterator[Mount]:
    yield from inside.libraries
    for path, text in inside.accounts(accounts(user, home, inside.shell)).items():
        yield Mount("text", path, text, folder=False)
    is_hosts = inside.python == inside.hosts_python
    for name in ("python", "python3"):
        if is_hosts or not inside.image.which(name):
            yield Mount(
                "text", f"{OUR_PROGRAMS}/{name}", environment.runner(*inside.python), folder=False
            )


def kernel_files(policy: Policy, user: Identity) -> Iterator[Mount]:
    for path, text in _DEVICE_LINKS.items():
        yield Mount("link", path, text)
    for path in (*filter(os.path.exists, system.DEVICES), *system.devices(policy.devices)):
        real = os.path.realpath(path)
        yield Mount("device", path, real, writable=True, folder=False)
    if "gpu" in policy.devices:
        yield Mount("bind", "/sys", "/sys")  # Drivers look their devices up there.
    yield Mount("devpts", "/dev/pts", writable=True)
    # Root needs no capability to write the kernel's settings.
    yield Mount("proc", "/proc", writable=not user.is_root)


def tool_files(python: tuple[str, ...]) -> Iterator[Mount]:
    module = f"{OUR_MODULES}/ringfence_tools.py"
    source = os.path.join(os.path.dirname(guest.__file__), "tools.py")
    yield Mount("copy", module, source, folder=False)
    launcher = environment.runner(*python, "-I", "-S", module)
    yield Mount("text", f"{OUR_PROGRAMS}/ringfence-tool", launcher, folder=False)


def network_files(network: NetworkConfig) -> Iterator[Mount]:
    resolver = f"nameserver {RESOLVER}\n"
    if network.mode == "host":
        for path in filter(os.path.exists, ("/etc/resolv.conf", "/etc/hosts")):
            yield Mount(
                "copy", path, os.path.realpath(path), folder=False, born=os.stat(path).st_ctime_ns
            )
    else:
        yield Mount("text", "/etc/resolv.conf", resolver, folder=False)
    if network.mode != "none":
        yield Mount("text", TRUSTED, network.certificates + network.authority, folder=False)


def accounts(user: Identity, home: str, shell: str = "") -> dict[str, str]:
    uid, gid = user.inside
    home = "/" if set(home) & set(":\n") else home
    users = {"root": "0:0::/root:/bin/sh", "nobody": "65534:65534::/:/bin/false"}
    groups = {"root": 0, "nogroup": 65534, user.name: gid}
    users[user.name] = f"{uid}:{gid}::{home}:{shell or environment.shell()}"
    return {
        "/etc/passwd": "".join(f"{name}:x:{entry}\n" for name, entry in users.items()),
        "/etc/group": "".join(f"{name}:x:{number}:\n" for name, number in groups.items()),
        "/etc/hostname": f"{HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }


def identity(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino
