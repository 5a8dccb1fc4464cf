"""Plans a sandbox's root: what is mounted where, and the Landlock rules that say the same."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ringfence import guest
from ringfence.backends import environment, system, trust
from ringfence.backends.access import Access, home_folder, trace
from ringfence.backends.native.host import Identity
from ringfence.backends.wiring import EXPLICIT_ADDRESS, Wiring
from ringfence.launcher import HOSTNAME
from ringfence.linux import landlock
from ringfence.linux.calls import birth_time
from ringfence.linux.listeners import RESOLVER
from ringfence.linux.mounts import OWN, STAGE, Mount
from ringfence.paths import nearest, within
from ringfence.policy import Policy
from ringfence.policy.model import wanted_home

if TYPE_CHECKING:
    from ringfence.backends.native.interior import Interior

SCRATCH_WORKSPACE = "/workspace"
_OUR_PROGRAMS = "/.ringfence/bin"
OUR_MODULES = "/.ringfence/python"
_TRUSTED = "/.ringfence/certificates.pem"
_SPARE_TEMP = "/.ringfence/tmp"
_VAR_TEMP = "/var/tmp"
_FROM_HOST = ("bind", "overlay", "pin")
_STORAGE = ("scratch", "overlay", "bind", "root", "workdir")
_NO_WORKDIR = ("/proc", "/dev", "/.ringfence")
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
}


class Runtime(Protocol):
    """The sandbox's Python, with what `system.python_paths` says of it."""

    python: system.Interpreter
    python_paths: list[str]
    python_links: dict[str, str]


class Layout(NamedTuple):
    mounts: tuple[Mount, ...]
    rules: tuple[tuple[str, int], ...]
    cwd: str
    seed: str  # the scratch folder behind a read-only workspace, which `files` are put in
    layer: str  # the scratch folder that holds the workspace's changes
    tools: str  # where its programs reach the gate, if they do
    hidden: tuple[str, ...]
    protected: tuple[str, ...]
    watched: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    python: tuple[str, ...] = ()  # in an image, the command that runs Python code


def plan(
    policy: Policy,
    access: Access,
    user: Identity,
    runtime: Runtime,
    disk: str | None,
    network: Wiring,
    tools: bool,
    inside: Interior | None = None,
    var_temp: bool = False,
) -> Layout:
    """`disk` is the host folder for scratch space, if that isn't to be a tmpfs."""
    home = home_folder()
    real_home, home_links = trace(home)
    tree = _Tree(user)
    for grant in access.grants:
        tree.add_host(
            grant.path, grant.mode, policy, optional="/" in policy.write and grant.mode == "write"
        )
    granted = dict(tree.mounts)
    # A home that the image has is part of its root, with whatever it has installed there.
    has_home = inside and inside.has_folder(home) and (inside.writable or policy.read_only)
    temp = tree.add_scratch(policy, None if has_home else real_home)
    user_site = runtime.python.user_site and os.path.realpath(runtime.python.user_site)
    python_paths, python_links = (inside or runtime).python_paths, (inside or runtime).python_links
    own_home = "" if inside or access.workspace else wanted_home(policy)
    if own_home:
        taken_paths = (*granted, *python_paths, *python_links, *home_links)
        tree.add_home(policy, own_home, taken_paths)
    is_home = own_home in tree.mounts and tree.mounts[own_home].source == "workspace"
    cwd = access.workspace or tree.add_workspace(
        policy, inside.workdir if inside else own_home * is_home
    )
    users_home = cwd if own_home else home
    for path in python_paths:
        # The host runs this Python, so it stays read-only even inside a writable folder.
        around = tree.around(path, granted)
        is_prefix = any(within(path, os.path.realpath(top)) for top in runtime.python.prefixes)
        if path not in tree.mounts and (not around or (around.writable and is_prefix)):
            # Where pip installs, it does so into a private layer.
            takes_packages = path == user_site or os.path.exists(f"{path}/pyvenv.cfg")
            layered = takes_packages and not (policy.read_only or policy.noexec)
            tree.add_host(path, "overlay" if layered else "read", policy, optional=True)
            tree.pin_ancestors(path)
    for step in _network(network):
        if not tree.shows(step.target):
            tree.add(step)
        elif network.mode == "proxy":
            # The host's /etc is granted, and its own file names a resolver that is out of reach.
            real = os.path.realpath(step.target)
            if os.path.exists(real) or not tree.shows(real):
                tree.add(step._replace(kind="cover", target=real))
    executable = runtime.python.executable
    programs = _images(inside, user, home) if inside else _hosts(user, users_home, executable)
    for step in (*programs, *_system(policy, user)):
        if not tree.around(step.target, granted) and step.target not in tree.mounts:
            tree.add(step)
    for link, text in {**home_links, **python_links, **access.links}.items():
        taken = link in tree.mounts or (inside and inside.has_folder(link))
        if not tree.shows(link) and not taken:
            tree.add(Mount("link", link, text))
    for path in access.protected:
        if path not in tree.mounts:
            tree.pin_ancestors(path)
            tree.add(_over("pin", path))
    for path in access.hidden:
        tree.hide(path, keep=python_paths)
    for path in (*access.withheld, *filter(os.path.isdir, system.NOT_PROGRAMS)):
        if path not in granted:
            tree.mask(path)
    for step in _tools(inside.python if inside else (executable,)) if tools else ():
        tree.add(step)
    if var_temp and not inside and tree.is_free(_VAR_TEMP):
        tree.add(Mount("link", _VAR_TEMP, temp))
    if disk:
        tree.add(Mount("bind", f"{STAGE}/disk", disk, writable=True, identity=identity(disk)))

    mounts = tree.ordered()
    if inside:
        own = [] if cwd in tree.mounts else [_workdir(cwd, policy)]
        mounts = (inside.root(user.switch), *own, *_carried(mounts))
    workspace = next(step for step in mounts if step.target == cwd)
    seed_name, layer = _in_scratch(workspace)
    seed_name = "" if workspace.writable else seed_name
    ours = [_OUR_PROGRAMS] if any(within(path, _OUR_PROGRAMS) for path in tree.mounts) else []
    usual = inside.search if inside else [os.path.dirname(executable), *system.PATH]
    search = [*ours, *usual]
    search += [f"{home}/.local/bin"] if user_site else []
    env = environment.variables(policy, user=user.name, home=users_home, temp=temp, path=search)
    if own_home and user_site:  # Python was started with the caller's home, and looks there.
        env["PYTHONUSERBASE"] = f"{home}/.local"
    if inside:
        env |= {"SHELL": inside.shell, **inside.image.env, "PATH": env["PATH"]}
    if network.mode != "none":
        env |= trust.variables(_TRUSTED)
    if network.mode == "proxy":
        env["RINGFENCE_PROXY"] = EXPLICIT_ADDRESS
    if tools:
        env["PYTHONPATH"] = ":".join(filter(None, [OUR_MODULES, env.get("PYTHONPATH")]))
    socket = f"{STAGE}/tools" * tools
    rules = (
        *[(socket, landlock.CONNECT)] * tools,
        *_rules(mounts, granted),
        *([(cwd, landlock.WRITE)] if seed_name else []),
    )
    return Layout(
        mounts,
        rules,
        cwd,
        seed_name,
        layer,
        socket,
        tuple(access.hidden),
        tuple(access.protected),
        tuple(access.watched),
        tuple(env.items()),
        inside.python if inside else (),
    )


class _Tree:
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

    def add_host(self, path: str, mode: str, policy: Policy, optional: bool = False) -> None:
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
        """Where work happens if no folder is named: in an image's `workdir`, if that is free."""
        around = self.around(workdir)
        is_reserved = any(within(workdir, own) for own in _NO_WORKDIR)
        if not workdir or is_reserved or (workdir not in self.mounts and self.shows(workdir)):
            workdir = SCRATCH_WORKSPACE
        elif not around:
            return workdir
        if workdir not in self.mounts:
            self.add(Mount("scratch", workdir, "workspace", not policy.read_only, policy.noexec))
        return workdir

    def hide(self, path: str, keep: list[str]) -> None:
        for target, step in list(self.mounts.items()):
            if within(target, path) and step.kind != "scratch" and target not in keep:
                del self.mounts[target]
        self.mask(path)

    def mask(self, path: str) -> None:
        if self.shows(path):
            self.pin_ancestors(path)
            self.add(_over("mask", path))

    def pin_ancestors(self, path: str) -> None:
        """Renaming a folder above `path` would free its place on the host, for now or later."""
        folder = os.path.dirname(path)
        around = self.around(folder)
        if around and around.writable and around.kind in ("bind", "pin"):
            while folder != around.target:
                self.add(_over("pin", folder, writable=True))
                folder = os.path.dirname(folder)

    def ordered(self) -> tuple[Mount, ...]:
        """Parents first, with what follows from each step's place filled in."""
        done: dict[str, Mount] = {}
        for target in sorted(self.mounts, key=lambda path: (path == STAGE, path.split("/"))):
            step, parent = self.mounts[target], self.around(target, done)
            fresh = step.kind in OWN or bool(parent and parent.fresh)
            staged = fresh and step.kind in ("bind", "overlay")
            ours = parent is None or parent.kind not in _FROM_HOST
            done[target] = step._replace(ours=ours, fresh=fresh, name=str(len(done)) * staged)
        return tuple(done.values())


def _workdir(path: str, policy: Policy) -> Mount:
    return Mount("workdir", path, "image", not policy.read_only, policy.noexec, fresh=True)


def _carried(mounts: tuple[Mount, ...]) -> Iterator[Mount]:
    """`mounts`, each followed by the step that brings it from the template to an image's root."""
    outer = STAGE
    for step in mounts:
        yield step
        if step.fresh or within(step.target, outer) or within(step.target, STAGE):
            continue
        if step.kind == "link":  # A root that is borrowed may lack it.
            yield step._replace(fresh=True)
        else:
            outer = step.target
            yield Mount("carry", step.target, folder=step.folder, fresh=True)


def _in_scratch(workspace: Mount) -> tuple[str, str]:
    """The folders there that hold the whole workspace, and its changes."""
    if workspace.kind == "workdir":
        name, below = workspace.source, workspace.target
    elif workspace.kind == "overlay":
        name, below = workspace.name, ""
    else:
        return (workspace.source, workspace.source) if workspace.kind == "scratch" else ("", "")
    return f"{name}.merged{below}", f"{name}.upper{below}"


def _is_workspace(path: str, policy: Policy) -> bool:
    return policy.workspace is not None and path == os.path.realpath(policy.workspace)


def _over(kind: str, path: str, writable: bool = False) -> Mount:
    """A mount on the host's `path`. It falls off if that is removed, so a new one is a new plan."""
    found = os.lstat(path)
    folder, known = stat.S_ISDIR(found.st_mode), (found.st_dev, found.st_ino)
    born = (folder and birth_time(None, path)) or found.st_ctime_ns
    return Mount(kind, path, writable=writable, folder=folder, identity=known, born=born)


def identity(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino


def _hosts(user: Identity, home: str, python: str) -> Iterator[Mount]:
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
        yield Mount("link", f"{_OUR_PROGRAMS}/python", python)
        yield Mount("link", f"{_OUR_PROGRAMS}/python3", python)


def _images(inside: Interior, user: Identity, home: str) -> Iterator[Mount]:
    yield from inside.libraries
    for path, text in inside.accounts(accounts(user, home, inside.shell)).items():
        yield Mount("text", path, text, folder=False)
    is_hosts = inside.python == inside.hosts_python
    for name in ("python", "python3"):
        if is_hosts or not inside.image.which(name):
            yield Mount(
                "text", f"{_OUR_PROGRAMS}/{name}", environment.runner(*inside.python), folder=False
            )


def _system(policy: Policy, user: Identity) -> Iterator[Mount]:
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


def own_folders(mounts: tuple[Mount, ...]) -> dict[str, str]:
    """By target, the folders in scratch space that a second box can share."""
    return {
        step.target: step.source if step.kind == "scratch" else f"{step.name}.merged"
        for step in mounts
        if step.kind in ("scratch", "overlay", "root") and step.target != STAGE
    }


def _tools(python: tuple[str, ...]) -> Iterator[Mount]:
    module = f"{OUR_MODULES}/ringfence_tools.py"
    source = os.path.join(os.path.dirname(guest.__file__), "tools.py")
    yield Mount("copy", module, source, folder=False)
    launcher = environment.runner(*python, "-I", "-S", module)
    yield Mount("text", f"{_OUR_PROGRAMS}/ringfence-tool", launcher, folder=False)


def _network(network: Wiring) -> Iterator[Mount]:
    resolver = f"nameserver {RESOLVER}\n"
    if network.mode == "host":
        for path in filter(os.path.exists, ("/etc/resolv.conf", "/etc/hosts")):
            yield Mount(
                "copy", path, os.path.realpath(path), folder=False, born=os.stat(path).st_ctime_ns
            )
    else:
        yield Mount("text", "/etc/resolv.conf", resolver, folder=False)
    if network.mode != "none":
        yield Mount("text", _TRUSTED, network.certificates + network.authority, folder=False)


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


def _rules(mounts: tuple[Mount, ...], granted: dict[str, Mount]) -> Iterator[tuple[str, int]]:
    yield "/", landlock.READ
    yield "/dev", landlock.WRITE_FILE
    for step in mounts:
        if step.kind == "proc":
            yield step.target, landlock.WRITE if step.writable else landlock.READ
        elif step.kind in _STORAGE and step.writable and not step.target.startswith(f"{STAGE}/"):
            yield step.target or "/", landlock.WRITE
        # A socket of the host's is a service: naming its folder doesn't open it.
        if step.target in granted and step.kind == "bind" and not step.folder:
            yield step.target, landlock.CONNECT | landlock.READ
