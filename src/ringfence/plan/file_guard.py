"""Plans the supervisor's guard over the host's folders, for both `native` and `landlock`.

That is the part of its plan that keeps hidden paths in place and unchanged for git, and sets up
the private layer. For a sandbox with no supervisor, `masked` hides the host's FIFOs and sockets.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ringfence.errors import Unavailable
from ringfence.git.shown import CONFIG, INDEX, LOG
from ringfence.guest.supervisor import dispatch
from ringfence.guest.supervisor.fast_path import USUALLY_PLAIN
from ringfence.linux import landlock, seccomp
from ringfence.linux.seccomp.bpf import numbers
from ringfence.paths import nearest
from ringfence.plan import protected
from ringfence.plan.access import Access, Mode
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import CallNumbers, HidingPlan, PrivateLayerPlan

FOR_PRIVATE_LAYER = ("getcwd", "getdents64")
"""The calls that a supervisor gets only if some file has two paths."""

_CONFIGS = ("config", "config.worktree")
_MOST_BACKED_UP = 64
_NAME_MAX = 255
_MOST_SEARCHED = 1000  # entries of a hidden folder, for a program
# Git removes and moves these as part of its work.
_COMES_AND_GOES = re.compile(r"/(?:modules|worktrees)/|/\.git\Z")

MAX_SEARCHED = 100_000  # names, the shallowest first
MAX_MASKED = 256


class Guard:
    """What only the supervisor can enforce, by path, in folders that a sandbox uses directly.

    A mount or a Landlock rule is tied to an inode, so it lapses when the host replaces the file.
    """

    def __init__(self, policy: Policy, access: Access) -> None:
        self._access = access
        self._modes: dict[str, Mode] = {
            path: "read" if policy.read_only and mode == "write" else mode
            for path, mode in access.grants
        }
        self.written = [
            p for p, mode in self._modes.items() if mode == "write" and os.path.isdir(p)
        ]
        top = access.repository
        is_read = top and access.workspace in self.written and self.mode_of(top) == "read"
        self.checkout = top if is_read else None
        """The checkout around a written workspace, in which git's changes are held back."""
        self.hidden = [path for path in (*access.hidden, *access.withheld) if self.mode_of(path)]
        files = (path for path in self.hidden if os.path.isfile(path))
        self.backups = [
            backup
            for path in itertools.islice(files, _MOST_BACKED_UP)
            for backup in _backups(path)
            if len(os.fsencode(os.path.basename(backup))) <= _NAME_MAX
            and not os.path.lexists(backup)
        ]
        """Where an editor would put a copy of a hidden file."""
        self.exposed = [
            path
            for path in self.hidden
            if self.mode_of(path) != "overlay" and not os.path.isdir(path)
        ]
        """The hidden files that the host could save anew."""
        direct = {path: mode for path, mode in self._modes.items() if mode != "overlay"}
        self.named = {
            os.fsencode(path): mode == "write"
            for path, mode in direct.items()
            if not os.path.isdir(path)
        }
        """The files that the policy names, and whether for writing."""
        self.shows_endpoints = not all(map(os.path.isfile, direct))
        """Whether a FIFO or socket of the host's is in sight, or could come to be."""
        self._other_worktrees = [
            folder
            for folder, name in map(os.path.split, access.protected)
            if name == "gitdir" and self.mode_of(folder) == "write"
            if os.path.basename(os.path.dirname(folder)) == "worktrees"
            if not self.mode_of(protected.checkout_of(folder))
        ]
        """Git takes a worktree that it can't see to be gone, and would prune its folder."""
        self._git_files = [f for f in access.git_files if self.mode_of(f.path) != "overlay"]
        self.changes_view = bool(self.written or self._git_files)
        """Whether programs are to see other files than the host has."""
        # A config that has no token yet may get one.
        self.has_layer = self.changes_view or any(os.path.isdir(f"{p}/.git") for p in direct)
        """Whether there is a private layer, which also filters git's files."""

    def mode_of(self, path: str) -> Mode | None:
        return self._modes.get(nearest(path, self._modes))

    def read_only(self) -> list[str]:
        """The protected paths that the kernel can keep read-only too, beneath the private layer."""
        return self._other_worktrees + [
            path
            for path in self._access.protected
            if self.mode_of(path) == "write"
            and os.path.basename(path) not in _CONFIGS
            and not _COMES_AND_GOES.search(path.removeprefix(nearest(path, self._modes)))
        ]

    def unsplit(self) -> list[str]:
        """The hidden paths in written folders that Landlock need not know of.

        To close one, it would have to keep new programs beside it from running. The supervisor
        can't stop an exec, so a hidden program stays with Landlock.
        """
        paths = (*self.hidden, *self.backups)
        return [path for path in paths if self.mode_of(path) == "write" and not _has_program(path)]

    def dotted(self) -> tuple[bytes, tuple[bytes, ...]] | None:
        """`View`'s argument `dotted`, if the home folder's dot entries are hidden."""
        access = self._access
        if not access.dot_entries_of:
            return None
        kept = (b".git",) if access.workspace == access.dot_entries_of else ()
        return os.fsencode(access.dot_entries_of), kept

    def new_credentials(self) -> tuple[bytes, bytes | None, list[bytes]] | None:
        """`NewCredentials`' arguments, if some of the project is used directly."""
        access = self._access
        project = access.repository or access.workspace
        if not (project and access.workspace) or self.mode_of(project) == "overlay":
            return None
        is_overlay = self.mode_of(access.workspace) == "overlay"
        overlay = os.fsencode(access.workspace) if is_overlay else None
        return os.fsencode(project), overlay, encoded(access.shown_credentials)

    def private_layer(self, folder: str) -> PrivateLayerPlan | None:
        """The plan of a private layer in `folder`, if there is to be one."""
        if not self.has_layer:
            return None
        access = self._access
        known = [p for p in (*access.protected, *access.watched) if self.mode_of(p) == "write"]
        known += self._other_worktrees
        configs = [
            path
            for path in known
            if os.path.basename(path) in _CONFIGS
            and os.path.exists(f"{os.path.dirname(path)}/HEAD")
        ]
        files = self._git_files
        configs += [file.path for file in files if file.kind == CONFIG]
        return {
            "folder": os.fsencode(folder),
            "grants": {os.fsencode(path): mode == "write" for path, mode in self._modes.items()},
            "workspace": os.fsencode(access.workspace or ""),
            "checkout": os.fsencode(self.checkout or ""),
            "renames": sorted(calls(("rename", "renameat", "renameat2"))["names"]),
            "removals": sorted(calls(("rmdir", "unlinkat"))["names"]),
            "known": encoded(known),
            "configs": encoded(configs),
            "rule": protected.OUTERMOST.encode(),
            "holder": protected.HOLDER.encode(),
            "skipped": {os.fsencode(f.path): list(f.skipped) for f in files if f.kind == INDEX},
            "masked": any(file.kind == CONFIG for file in files),
            "logs": encoded(file.path for file in files if file.kind == LOG),
        }


def calls(names: Iterable[str]) -> CallNumbers:
    """The part of a supervisor's plan that says which call has which number."""
    known, names = numbers(seccomp.machine()), set(names)
    return {
        "numbers": {
            name: known[name] for name in (*dispatch.OUR_CALLS, *dispatch.FORKS) if name in known
        },
        "names": {known[name]: name for name in names if name in known},
        "usually_plain": {known[name]: row for name, row in USUALLY_PLAIN.items() if name in known},
    }


def encoded(paths: Iterable[str]) -> list[bytes]:
    return sorted(set(map(os.fsencode, paths)))


def _backups(path: str) -> list[str]:
    folder, name = os.path.split(path)
    swap = f"{folder}/.{name.removeprefix('.')}"
    return [f"{path}~", f"{folder}/#{name}#", f"{swap}.swp", f"{swap}.swo"]


def _has_program(top: str) -> bool:
    beneath = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    paths = [top, *itertools.islice(beneath, _MOST_SEARCHED)]
    return len(paths) > _MOST_SEARCHED or any(
        os.path.isfile(path) and os.access(path, os.X_OK) for path in paths
    )


def plan(access: Access) -> HidingPlan:
    """The arguments of the supervisor's `Immovable` and `Indexes`."""
    modes = dict[str, str](access.grants)

    def around(path: str) -> str | None:
        return modes.get(nearest(os.path.dirname(path), modes))

    hidden = {*access.hidden, *access.withheld} - modes.keys()
    return {
        "immovable": {
            os.fsencode(path): (path in hidden, mode == "overlay")
            for path in sorted({*hidden, *modes})
            if (mode := around(path)) in ("overlay", "write")
        },
        "indexes": {
            os.fsencode(file.path): (file.skipped, around(file.path) == "overlay")
            for file in access.git_files
            if file.kind == INDEX
        },
    }


def masked(access: Access, *, has_landlock: bool = True) -> Access:
    """`access`, with the host's present FIFOs and sockets withheld, unless the policy names them.

    `has_landlock`: the sandbox gets our Landlock rules, which can hold sockets if it is new enough.
    """
    holds_sockets = has_landlock and landlock.abi() >= landlock.FIRST_WITH_CONNECT
    kinds = [stat.S_IFIFO] if holds_sockets else [stat.S_IFIFO, stat.S_IFSOCK]
    found = [entry.path for entry in _special_files(access) if _kind(entry) in kinds]
    if len(found) > MAX_MASKED:
        raise Unavailable(
            f"backend: without a supervisor, no more than {MAX_MASKED} sockets and named pipes can "
            f"be closed, such as {found[-1]!r}; hide their folder, or use the landlock back end"
        )
    return access._replace(withheld=[*access.withheld, *found])


def _special_files(access: Access) -> Iterator[os.DirEntry[str]]:
    """What is neither a file nor a folder, in the folders that are granted directly."""
    skipped = {*access.hidden, *access.withheld, *(path for path, _ in access.grants)}
    folders = [path for path, mode in access.grants if mode != "overlay" and path != "/sys"]
    left = MAX_SEARCHED
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as scan:
            for entry in itertools.islice(scan, left):
                left -= 1
                if entry.is_file(follow_symlinks=False) or entry.path in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif not entry.is_symlink():
                    yield entry
        if not left:
            return


def _kind(entry: os.DirEntry[str]) -> int:
    try:
        return stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)
    except OSError:
        return 0
