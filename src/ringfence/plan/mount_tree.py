"""Collects a sandbox's mounts while `layout` plans them, and lists the base mounts.

The base mounts are what every root has beside the policy's paths: programs, devices, /proc and a
few generated files.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence import guest
from ringfence.guest import HOSTNAME
from ringfence.linux import RESOLVER
from ringfence.linux.calls import birth_time
from ringfence.linux.mounts import OWN, STAGE, Mount, MountKind
from ringfence.paths import nearest, within
from ringfence.plan import system
from ringfence.plan.network_config import NetworkConfig
from ringfence.plan.system import Identity
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.git.shown import ShownFile
    from ringfence.plan.access import Mode
    from ringfence.plan.image_root import ImageRoot


SCRATCH_WORKSPACE = "/workspace"
_SPARE_TEMP = "/.ringfence/tmp"
_FROM_HOST = ("bind", "overlay", "pin")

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


class MountTree:
    """The mounts by target. `ordered` gives them as they are to be applied."""

    def __init__(self, user: Identity) -> None:
        self.mounts: dict[str, Mount] = {}
        self._user = user

    def add(self, step: Mount) -> None:
        self.mounts[step.target] = step

    def around(self, path: str, among: dict[str, Mount] | None = None) -> Mount | None:
        """The mount that `path` lies in or on."""
        among = self.mounts if among is None else among
        return among.get(nearest(path, among))

    def shows(self, path: str) -> bool:
        """Whether the host's `path` appears in the sandbox."""
        around = self.around(path)
        return around is not None and (around.kind in _FROM_HOST or around.kind == "copy")

    def is_free(self, path: str) -> bool:
        """Whether nothing is planned at, above or beneath `path`."""
        return not any(within(path, other) or within(other, path) for other in self.mounts)

    def add_host(self, path: str, mode: Mode, policy: Policy, optional: bool = False) -> None:
        found = os.stat(path)
        mapped = self._user.switch and (
            not system.is_system(path) or (mode == "read" and os.path.isfile(path))
        )
        step = Mount(
            "overlay" if mode == "overlay" else "bind",
            path,
            path,
            writable=mode != "read" and not policy.read_only,
            noexec=policy.noexec and (mode != "read" or _is_workspace(path, policy)),
            folder=stat.S_ISDIR(found.st_mode),
            identity=(found.st_dev, found.st_ino),
            born=birth_time(None, path) or 0,
            optional=optional,
            owner=(found.st_uid, found.st_gid) if mapped else None,
        )
        self.add(step)

    def add_scratch(self, policy: Policy, home: str | None) -> str:
        """Add the folders that start empty, and return the temp folder's path."""
        temp = "/tmp"
        if host_temp := self.mounts.get(temp):
            temp = temp if host_temp.writable else _SPARE_TEMP
        wanted = [(temp, "tmp", True), ("/dev/shm", "shm", True), (STAGE, "run", True)]
        if home and not self.shows(home):
            wanted.append((home, "home", not policy.read_only))
        for target, name, writable in wanted:
            if target not in self.mounts:
                self.add(Mount("scratch", target, name, writable, policy.noexec))
        return temp

    def add_home(self, policy: Policy, home: str, from_host: tuple[str, ...]) -> None:
        """Put the scratch workspace at `home`, unless something of the host's is there."""
        if not any(within(path, home) or within(home, path) for path in from_host):
            self.add(Mount("scratch", home, "workspace", not policy.read_only, policy.noexec))

    def add_workspace(self, policy: Policy, workdir: str) -> str:
        """Add the workspace of a policy that names none: an image's `workdir`, if that is free."""
        around = self.around(workdir)
        is_reserved = any(within(workdir, own) for own in system.OWN_FOLDERS)
        if not workdir or is_reserved or (workdir not in self.mounts and self.shows(workdir)):
            workdir = SCRATCH_WORKSPACE
        elif not around:
            return workdir
        if workdir not in self.mounts:
            self.add(Mount("scratch", workdir, "workspace", not policy.read_only, policy.noexec))
        return workdir

    def hide(self, paths: list[str], keep: list[str]) -> None:
        """Mask `paths`, none of which lies within another, and drop the mounts beneath them."""
        masks = {path: Mount("mask", path) for path in paths}
        for target, step in list(self.mounts.items()):
            if self.around(target, masks) and step.kind != "scratch" and target not in keep:
                del self.mounts[target]
        for path in paths:
            self.mask(path)

    def mask(self, path: str) -> None:
        if self.shows(path):
            self.pin_ancestors(path)
            self.add(mount_over("mask", path))

    def pin(self, path: str) -> None:
        """Keep the host's `path` read-only and in its place, unless its changes are reviewed."""
        around = self.around(path)
        if around and around.kind == "overlay" and not around.optional:
            return
        self.pin_ancestors(path)
        self.add(mount_over("pin", path))

    def show_git_files(self, files: tuple[ShownFile, ...]) -> None:
        """Put masked configs and the like in place of the host's."""
        if not files:
            return
        from ringfence.git.shown import CONFIG

        for file in files:
            around = self.around(file.path)
            if not around or around.kind not in _FROM_HOST:
                continue
            if around.kind == "overlay":
                row = file.path[len(around.target) + 1 :], file.data, file.mode, file.mtime_ns
                self.add(around._replace(stand_ins=(*around.stand_ins, row)))
            elif file.kind == CONFIG or not around.writable:  # Git has to write the others.
                self.pin_ancestors(file.path)
                self.add(mount_over("cover", file.path)._replace(source=os.fsdecode(file.data)))

    def pin_ancestors(self, path: str) -> None:
        """Pin the folders above `path`, since renaming one would free that path on the host."""
        folder = os.path.dirname(path)
        around = self.around(folder)
        if around and around.writable and around.kind in ("bind", "pin"):
            while folder != around.target:
                self.add(mount_over("pin", folder, writable=True))
                folder = os.path.dirname(folder)

    def ordered(self) -> tuple[Mount, ...]:
        """Parents first, with what follows from each step's place filled in."""
        done: dict[str, Mount] = {}
        for target in sorted(self.mounts, key=lambda path: (path == STAGE, path.split("/"))):
            step, parent = self.mounts[target], self.around(target, done)
            fresh = step.kind in OWN or bool(parent and parent.fresh)
            staged = fresh and step.kind in ("bind", "overlay", "cover")
            ours = parent is None or parent.kind not in _FROM_HOST
            done[target] = step._replace(ours=ours, fresh=fresh, name=str(len(done)) * staged)
        return tuple(done.values())


def mount_over(kind: MountKind, path: str, writable: bool = False) -> Mount:
    """A mount on the host's `path`. It falls off if that is removed, so a new one is a new plan."""
    found = os.lstat(path)
    folder, known = stat.S_ISDIR(found.st_mode), (found.st_dev, found.st_ino)
    born = (folder and birth_time(None, path)) or found.st_ctime_ns
    endpoint = stat.S_ISSOCK(found.st_mode) or stat.S_ISFIFO(found.st_mode)
    return Mount(
        kind, path, writable=writable, folder=folder, identity=known, born=born, endpoint=endpoint
    )


def _is_workspace(path: str, policy: Policy) -> bool:
    return policy.workspace is not None and path == os.path.realpath(policy.workspace)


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
                "text", f"{OUR_PROGRAMS}/{name}", system.runner(*inside.python), folder=False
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
    launcher = system.runner(*python, "-I", "-S", module)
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
    users[user.name] = f"{uid}:{gid}::{home}:{shell or system.shell()}"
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
