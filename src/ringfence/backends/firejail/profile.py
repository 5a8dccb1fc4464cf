"""Translates a layout into a firejail profile, in the caller.

Firejail starts from the host's root, and can't mount a folder at another path. So each top-level
folder is either blacklisted, or emptied but for what is whitelisted in it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import pwd
import re
from typing import NamedTuple

from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.launching import PACKAGE
from ringfence.errors import PolicyError, Unavailable
from ringfence.guest import HOSTNAME
from ringfence.linux import RESOLVER
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest, within
from ringfence.plan.access import Access
from ringfence.policy import Policy

OWN_NETWORK = (f"dns {RESOLVER}",)
_ALWAYS = (
    *"nonewprivs nogroups ipc-namespace private-dev".split(),
    *"no3d nodvd noinput nosound notv nou2f novideo".split(),
    "caps.drop all",
    f"hostname {HOSTNAME}",
    "blacklist /dev/log",
    # They tell of other sandboxes, and firejail leaves them open to root.
    *(f"blacklist /run/firejail/{name}" for name in ("name", "network", "profile", "sandbox")),
)
# Patterns, macros, comments, separators, and the spaces that it squeezes. It has no way to quote.
_SPECIAL = re.compile(r"""[&!?"<>%^{};,*\[\]#$]|(?<= ) | \Z""")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\]|(?<=\.)\.")
_LONGEST = 4000  # bytes
_ABSENT = ".ringfence-absent"  # Whitelisting a name empties its folder, even if nothing has it.
_REPLACED = ("/boot", "/etc", "/selinux", "/sys")  # Firejail covers these, whatever it is told.
_ACCOUNTS = ("passwd", "group", "nsswitch.conf", "hosts", "resolv.conf")


class Shown(NamedTuple):
    """How one of the host's paths appears in the sandbox."""

    writable: bool = False
    noexec: bool = False
    identity: tuple[int, int] | None = None
    is_pin: bool = False  # it is a mount point only so that it can't be renamed


def spell(path: str) -> str:
    """A pattern for `path`, with a `?` for each character that firejail would interpret."""
    return _SPECIAL.sub("?", _UNSAFE.sub("?", path))


def can_name(path: str) -> bool:
    """Whether firejail takes `spell(path)` to mean that path, and no other."""
    if _UNSAFE.search(path) or len(os.fsencode(path)) > _LONGEST:
        return False
    return not _SPECIAL.search(path) or set(glob.iglob(spell(path))) <= {path}


@dataclasses.dataclass
class HostView:
    """What the sandbox is to see of the host, by real path."""

    paths: dict[str, Shown]
    masks: dict[str, tuple[int, int]]
    links: list[str]
    pinned_links: list[str]
    noexec: bool
    seeded: str = ""  # a workspace that firejail leaves writable, and the shim makes read-only

    @property
    def tmpfs(self) -> list[str]:
        """The writable folders that firejail makes."""
        return [path for path in ("/tmp", "/dev/shm") if path not in self.paths]

    def of_box(self, directories: Directories, policy: Policy, *, seeds: bool) -> HostView:
        """Add one box's own folders. `seeds`: the shim can fill a read-only workspace."""
        paths = self.paths | {root: _shown(root) for root in directories.roots}
        paths |= {path: _shown(path, True, policy.noexec) for path in directories.own}
        seeded = ""
        if seeds and policy.read_only and directories.cwd not in self.paths:
            seeded = directories.cwd
            paths[seeded] = _shown(seeded, False, policy.noexec)
        return dataclasses.replace(self, paths=paths, seeded=seeded)

    def lines(self) -> list[str]:
        shown = [path for path in self.paths if not nearest(os.path.dirname(path), self.paths)]
        emptied, closed = self._tops()
        steps = [("whitelist", f"{folder}/{_ABSENT}") for folder in emptied]
        steps += [("whitelist", path) for path in (*shown, *self.links) if path.count("/") > 1]
        steps += [("blacklist", path) for path in closed]
        steps += [("read-only", folder) for folder in emptied if folder not in ("/tmp", "/run")]
        steps += [("noexec", path) for path in self.tmpfs if self.noexec]
        for path in sorted(self.paths, key=lambda path: path.split("/")):
            place = self.paths[path]
            writable = place.writable or path == self.seeded
            steps += [("read-only", path)] * (place.is_pin or not writable)
            steps += [("read-write", path)] * writable + [("noexec", path)] * place.noexec
        steps += [("blacklist", path) for path in self.masks]
        return [*_ALWAYS, *(f"{verb} {spell(path)}" for verb, path in steps)]

    def amendments(self) -> list[Mount]:
        """What firejail can't do: hold a link in place, and close a hidden file to root."""
        files = [path for path in self.masks if nearest(path, self.paths) and os.path.isfile(path)]
        return [
            *(Mount("pin", link, folder=False, ours=False) for link in self.pinned_links),
            *(Mount("bind", path, os.devnull, folder=False, ours=False) for path in files),
        ]

    def patterns(self) -> dict[str, str]:
        """The glob for each path that has one. If it matches another, firejail has shown that."""
        return {path: spell(path) for path in (*self.paths, *self.links) if _SPECIAL.search(path)}

    def covered(self) -> dict[str, tuple[int, int]]:
        emptied, closed = self._tops()
        found = dict(self.masks)
        for path in (*emptied, *closed, "/dev", "/dev/shm"):
            with contextlib.suppress(OSError):
                found[path] = _identity(path)
        return found

    def _tops(self) -> tuple[list[str], list[str]]:
        """The folders to empty, and what to blacklist."""
        home = _home()
        # Firejail needs its own folder in /run, and puts the user's two folders back.
        needed = {*self.paths, *self.links, "/run/firejail", "/tmp", home}
        emptied: list[str] = []
        closed: list[str] = []
        for entry in sorted(os.scandir("/"), key=lambda entry: entry.name):
            if not (entry.is_symlink() or entry.path in (*self.paths, "/proc", "/dev")):
                is_needed = any(within(path, entry.path) for path in needed)
                (emptied if is_needed else closed).append(entry.path)
        if os.path.isdir(home) and home != "/" and not nearest(home, self.paths):
            emptied += [] if home in emptied else [home]
            # It copies these into the empty home.
            restored = [f"{home}/.Xauthority", f"{home}/.asoundrc"]
            closed += [path for path in restored if path not in self.paths]
        runtime = f"/run/user/{os.getuid()}"
        if os.path.isdir(runtime) and not nearest(runtime, self.paths):
            emptied.append(runtime)
        return emptied, closed


def plan(policy: Policy, access: Access, isolation: Isolation, scratch: str) -> HostView:
    view = HostView({PACKAGE: _shown(PACKAGE)}, {}, [], [], policy.noexec)
    modes = {grant.path: grant.mode for grant in access.grants}
    for path, mode in modes.items():
        field = "workspace" if path == access.workspace or mode == "overlay" else mode
        _require_name(field, path)
        if within(path, "/dev") or within(path, "/run/firejail"):
            raise Unavailable(f"{field}: firejail has its own {path}; use bubblewrap")
    links = []
    for step in isolation.layout.mounts:
        in_copy = modes.get(nearest(step.target, modes)) == "overlay"
        if step.kind == "cover" and step.identity:  # Firejail can't show a censored copy.
            step = step._replace(kind="mask")
        if step.kind == "link":
            links.append(step.target)
        elif step.kind in ("pin", "mask") and not can_name(step.target):
            if not (in_copy and step.kind == "mask"):
                # Not Unavailable, since a sandbox may have made it.
                raise PolicyError(f"hide: {_would_misread(step.target)}")
        elif step.kind == "pin" and in_copy:
            continue  # In a copy, its changes are held back when they are reviewed.
        elif step.kind == "pin" and os.path.islink(step.target):
            view.pinned_links.append(step.target)
        elif step.kind == "pin":
            view.paths[step.target] = Shown(step.writable, policy.noexec, step.identity, True)
        elif step.kind == "mask" and step.identity and not in_copy:
            view.masks[step.target] = step.identity
        elif step.kind == "bind" or (step.kind == "overlay" and step.optional):
            writable = step.writable and step.kind == "bind"
            noexec = step.noexec and step.kind == "bind"
            is_replaced = step.source in _REPLACED or (step.source == "/root" and os.getuid())
            identity = None if is_replaced else step.identity
            view.paths[step.source] = Shown(writable, noexec, identity)
            links += [step.target] * (step.target != step.source)
        elif step.kind == "copy" and within(step.target, "/etc"):
            view.paths[step.source] = Shown()
            links += [step.target] * (step.target != step.source)
    for path in filter(os.path.isfile, (f"/etc/{name}" for name in _ACCOUNTS)):
        view.paths.setdefault(os.path.realpath(path), Shown())
        links += [path] * os.path.islink(path)
    if nearest(os.path.dirname(PACKAGE), view.paths) and PACKAGE not in modes:
        del view.paths[PACKAGE]
    for folder in (scratch, _home()):  # Firejail takes no pattern for these.
        if spell(folder) != folder:
            raise Unavailable(f"backend: {_would_misread(folder)}")
    for path in view.paths:
        _require_name("python", path)
    # The state folder holds the box's own, and firejail needs /run/firejail, so neither can be
    # blacklisted. The state folder is found from `scratch`, as XDG_STATE_HOME may have changed.
    _leave_out(os.path.realpath(f"{scratch}/../.."), view, links)
    for mask in list(view.masks):
        if any(within(path, mask) for path in view.paths):
            _leave_out(mask, view, links)
    _leave_out("/run/firejail", view, links)
    _leave_out(f"/home/{_ABSENT}", view, links)  # Firejail always empties /home.
    # Whitelisting a link shows what it leads to, so that must be on show already.
    view.links = [
        link
        for link in links
        if os.path.islink(link) and can_name(link) and not nearest(link, view.paths)
        if not within(link, "/dev") and nearest(os.path.realpath(link), view.paths)
    ]
    return view


def _leave_out(root: str, view: HostView, links: list[str]) -> None:
    """Hide `root` with no blacklist: each folder above it is replaced by its other entries."""
    view.masks.pop(root, None)
    while folder := nearest(root, view.paths):
        place = view.paths.pop(folder)
        if place.writable:
            raise Unavailable(
                f"write: firejail can't keep {root} out of {folder!r}; name the folders beside "
                "it, or use bubblewrap"
            )
        for entry in list(os.scandir(folder)) if folder != root else ():
            if entry.is_symlink():
                links.append(entry.path)
            elif can_name(entry.path) and entry.path not in view.masks:
                # Others may come and go meanwhile, so it needn't be there.
                view.paths.setdefault(entry.path, place._replace(identity=None))


def _require_name(field: str, path: str) -> None:
    if not can_name(path):
        raise Unavailable(f"{field}: {_would_misread(path)}")


def _would_misread(path: str) -> str:
    return f"firejail would misread the path {path!r}; rename it, or use bubblewrap"


def _home() -> str:
    """The home folder as firejail finds it: from the password file, and not from `HOME`."""
    try:
        return os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        raise Unavailable("backend: firejail needs the user to be in /etc/passwd") from None


def _identity(path: str) -> tuple[int, int]:
    found = os.lstat(path)
    return found.st_dev, found.st_ino


def _shown(path: str, writable: bool = False, noexec: bool = False) -> Shown:
    return Shown(writable, noexec, _identity(path))
