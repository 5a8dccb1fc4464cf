"""Plans, in the caller, what a `landlock` sandbox may do at each of the host's paths.

The result is the supervisor's plan. Its `View` holds the rights by real path, from which the guest
builds the Landlock rules, and the aliases that lead from /tmp and the like to the box's folders.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends.directories import Directories
from ringfence.backends.landlock.host import is_public
from ringfence.guest.supervisor import dispatch
from ringfence.guest.supervisor.view import DEVICE, READ, RUN, WRITE, View
from ringfence.linux import RESOLVER
from ringfence.paths import nearest, within
from ringfence.plan import file_guard, mount_tree, system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.plan.mount_tree import SCRATCH_WORKSPACE
from ringfence.plan.network_config import NetworkConfig
from ringfence.plan.python_files import PythonFiles
from ringfence.plan.system import Identity
from ringfence.policy import Policy, wanted_home

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import SupervisorPlan

_PROGRAM = READ | RUN
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts")


class SupervisorSettings(NamedTuple):
    """What the supervisor is told besides paths."""

    network: NetworkConfig
    processes: int | None  # the limit, if no cgroup holds it
    landlock: int  # the ABI version


class PathRules:
    """Planned once for a blueprint. `supervisor_plan` adds each box's own folders."""

    def __init__(
        self,
        policy: Policy,
        access: Access,
        python: PythonFiles,
        user: Identity,
        settings: SupervisorSettings,
    ) -> None:
        self._settings = settings
        self._policy, self._access = policy, access
        self.guard = file_guard.Guard(policy, access)
        self._user, self._python = user, python.select(access)
        self._data = READ if policy.noexec else _PROGRAM
        self.rights: dict[str, int] = {}
        self.home, home_links = trace(home_folder())
        self._links = {*home_links, *python.links, *access.links, "/proc/self"}
        self._links.update(f"/dev/{name}" for name in ("fd", "stdin", "stdout", "stderr", "ptmx"))
        self._texts = mount_tree.accounts(user, home_folder())
        self._texts["/etc/resolv.conf"] = f"nameserver {RESOLVER}\noptions use-vc\n"
        self._texts["/etc/hosts"] = f"127.0.0.1 localhost {os.uname().nodename}\n"
        self._texts["/etc/hostname"] = f"{os.uname().nodename}\n"
        self._add_grants()
        if self._around("/etc"):
            self._texts = {path: self._texts[path] for path in _NETWORK_FILES}
        shared = _NETWORK_FILES * (settings.network.mode == "host")
        self._texts = {path: text for path, text in self._texts.items() if path not in shared}
        self._add_system([*system.PROGRAMS, *system.settings(), *shared], python)
        self._withhold(user.is_root and policy.non_root)
        self._sockets = [os.fsencode(path) for path, _ in access.grants if not os.path.isdir(path)]
        self._calls = file_guard.calls(dispatch.HANDLERS)
        self._hiding = file_guard.plan(access)
        self._encoded = {os.fsencode(path): rights for path, rights in self.rights.items()}
        self._encoded_links = frozenset(map(os.fsencode, self._links))
        self._encoded_texts = {os.fsencode(k): os.fsencode(v) for k, v in self._texts.items()}
        self.shared_view = View(self._encoded, {}, (), installed=self._installed)
        """The rules that are the same for every box."""

    def _around(self, path: str) -> int:
        return self.rights.get(nearest(path, self.rights), 0)

    def _add_grants(self) -> None:
        policy, access = self._policy, self._access
        for path, mode in sorted(access.grants):
            if mode == "write" and not policy.read_only:
                self.rights[path] = self._data | WRITE
            elif mode != "overlay":
                self.rights[path] = (
                    self._data if mode == "write" or path == access.workspace else _PROGRAM
                )
            elif self._around(path):
                self.rights[path] = 0  # Only its copy is there.

    def _add_system(self, paths: list[str], python: PythonFiles) -> None:
        for path in filter(os.path.exists, paths):
            real, links = trace(path)
            self._links.update(links)
            if not self._around(real):
                self.rights[real] = _PROGRAM
        # A home folder may lie among the system's, and a service's account may have one of those.
        is_system = self.home in self.rights or self.home in system.PATH
        if self._around(self.home) and not (is_system or self.guard.mode_of(self.home)):
            self.rights[self.home] = 0
        prefixes = [os.path.realpath(prefix) for prefix in python.interpreter.prefixes]
        for path in self._python.emptied:
            self.rights.setdefault(path, 0)  # So that it isn't looked for in the sandbox's home.
        for path in self._python.paths:
            if self.guard.mode_of(path) == "overlay":
                continue  # It is found in the copy.
            # The host runs this Python, so it stays read-only even inside a writable folder.
            is_withheld = nearest(path, self._access.withheld)
            if (
                is_withheld
                or not self._around(path)
                or any(within(path, prefix) for prefix in prefixes)
            ):
                self.rights.setdefault(path, _PROGRAM)
        for path in (
            *filter(os.path.exists, system.DEVICES),
            *system.devices(self._policy.devices),
        ):
            self.rights[os.path.realpath(path)] = DEVICE
            self._links.add(path)
        if "gpu" in self._policy.devices:
            self.rights.setdefault("/sys", READ)  # Drivers look their devices up there.

    def _withhold(self, keeps_root: bool) -> None:
        access = self._access
        for path in self.guard.read_only():
            if (rights := self._around(path)) & WRITE:
                self.rights[path] = rights & ~WRITE
        hidden = set(access.hidden)
        for inner in [each for each in self.rights if nearest(each, hidden)]:
            if inner not in self._python.paths:
                del self.rights[inner]
        others = [*access.withheld, *self.guard.backups, *self._python.withheld]
        others += filter(os.path.isdir, system.NOT_PROGRAMS)
        others += _private("/etc") if keeps_root and self._around("/etc") else ()
        for path in (*access.hidden, *others):
            if self._around(path) and path not in self.rights:
                self.rights[path] = 0
        written = set(self.guard.written)
        # A rule on a written folder above can't be split without stopping new programs there.
        self._unsplit = [path for path in self._python.withheld if nearest(path, written)]
        self._installed = [
            os.fsencode(path)
            for path in self._python.installed
            if self.rights.get(path) == 0 and not (nearest(path, written) or os.path.isdir(path))
        ]

    def supervisor_plan(self, directories: Directories, listings: str) -> SupervisorPlan:
        access, network, encode = self._access, self._settings.network, os.fsencode
        own = dict.fromkeys(directories.roots, self._data)
        own |= dict.fromkeys(directories.own, self._data | WRITE)
        own[f"{directories.root}/bin"] = _PROGRAM
        layer = f"{directories.root}/private"
        if private := self.guard.private_layer(layer):
            own[f"{layer}/files"] = self._data | WRITE
        is_ours = within(directories.cwd, directories.roots[-1])
        seed = {directories.cwd: READ | WRITE} if self._policy.read_only and is_ours else {}
        aliases = {
            "/tmp": directories.temp,
            "/dev/shm": directories.shm,
            self.home: directories.home,
        }
        usual = wanted_home(self._policy) or SCRATCH_WORKSPACE
        aliases |= {} if access.workspace else {usual: directories.cwd}
        aliases = {path: target for path, target in aliases.items() if not self._around(path)}
        # A link on the way to the home folder has to lead to the sandbox's own.
        aliases |= {home_folder(): directories.home} if self.home in aliases else {}
        aliases |= directories.copies
        path_rules = self._encoded | {encode(path): rights for path, rights in own.items()}
        moved = {encode(path): encode(target) for path, target in aliases.items()}
        above = {folder for path in directories.copies for folder in _above(path)}
        closed = [path for path in above if self._user.switch and not is_public(path)]
        unsplit, dotted = [*self.guard.unsplit(), *self._unsplit], self.guard.dotted()
        view = View(
            path_rules,
            moved,
            self._encoded_links,
            copy=encode(directories.copy) if directories.copies else b"",
            closed=map(encode, closed),
            unsplit=map(encode, unsplit),
            installed=self._installed,
            dotted=dotted,
        )
        return {
            **self._calls,
            **self._hiding,
            "view": vars(view),
            "guards": bool(private or dotted),
            "opens_all": self.guard.shows_endpoints,
            # A rename could bring one of the host's from a written folder into the sandbox's own.
            "ownership": (
                self.guard.named,
                {encode(path): not private for path in directories.roots},
            ),
            "private": private,
            "grants": file_guard.encoded(path for path, _ in access.grants),
            "hidden": file_guard.encoded([*self.guard.hidden, *self._unsplit]),
            "new_credentials": self.guard.new_credentials(),
            "own": tuple(map(encode, directories.roots)),
            "far_links": any(_is_far(view, *map(encode, link)) for link in directories.links_out),
            "seed": {encode(path): rights for path, rights in seed.items()},
            "texts": self._encoded_texts,
            "sockets": self._sockets,
            "listings": encode(listings),
            "scripts": directories.run,
            "network": network.mode,
            "ports": (network.ports, network.local_ports),
            "processes": self._settings.processes,
            "landlock": self._settings.landlock,
            "explain": self._policy.explain,
            "observed": {},
        }


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _is_far(view: View, link: bytes, text: bytes) -> bool:
    """Whether the kernel would follow a copied link to another place than the view does."""
    target = os.path.normpath(os.path.join(os.path.dirname(link), text))
    return not text.startswith(b"/") or any(map(view.alias, (target, os.path.realpath(target))))


def _private(folder: str) -> Iterator[str]:
    """What an ordinary user couldn't read there, such as password hashes and the host's keys."""
    with os.scandir(folder) as entries:
        for entry in entries:
            mode = entry.stat(follow_symlinks=False).st_mode
            if not mode & stat.S_IROTH:
                yield entry.path
            elif stat.S_ISDIR(mode):
                yield from _private(entry.path)
