"""What the supervisor keeps from programs in granted folders, beyond the fixed path rules.

Hidden paths stay in place, credentials that the host makes later are hidden, and the host's
FIFOs and unix sockets stay shut.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from ringfence import credential_names
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.paths import FolderEntry, FoundFile, below, upwards
from ringfence.linux.calls import birth_time

_MOST_NOTED = 4096  # bytes

MAX_SHOWN = 65536  # the oldest then counts as the host's
MAX_SEARCHED = 1_000_000  # entries of a folder that is moved

MAX_OWN = 65536  # that are remembered; the oldest then counts as the host's
_CLOCK_SLACK = 20_000_000  # File times come from a coarser clock.


class _Pinned(NamedTuple):
    is_hidden: bool
    in_overlay: bool


class Immovable:
    """The hidden paths, and the grants within other grants, which have to stay where they are.

    On `native`, mounts hold them in an overlay, and this class only says why a call fails. In a
    copy of the workspace each is a placeholder, which nothing else keeps in place.
    """

    def __init__(self, places: dict[bytes, tuple[bool, bool]]) -> None:
        """`places` are by shown path."""
        self._places = {path: _Pinned(*place) for path, place in places.items()}
        held = (path for path, place in self._places.items() if place.in_overlay)
        self.names = {os.path.basename(each) for path in held for each in upwards(path)}
        """The last names of those in an overlay, and of the folders above them."""

    def hides(self, shown: bytes) -> bool:
        """Whether `shown` is, or is in, a hidden path of an overlay."""
        places = (self._places[path] for path in upwards(shown) if path in self._places)
        return all(next(places, (False,)))

    def note(self, shown: bytes) -> bytes:
        """The note for a refusal to move, replace or remove `shown`, if one of these is why."""
        if not (paths := [path for path in self._places if below(path, shown)]):
            return b"H" + shown if self.hides(shown) else b""
        text = b"\0".join(paths)
        if len(text) > _MOST_NOTED:
            text = text[:_MOST_NOTED].rpartition(b"\0")[0]
        return (b"F" if self._places[paths[0]].in_overlay else b"f") + text

    def check_move(self, call: Call, shown: bytes) -> None:
        """Refuse to move what is, or holds, one of these in an overlay."""
        if os.path.basename(shown) in self.names and (note := self.note(shown))[:1] == b"F":
            call.note = note
            raise failure(errno.EBUSY)


class NewCredentials:
    """Hides the credentials that the host makes or moves in a project while a sandbox is open.

    The supervisor makes each of the sandbox's own files there. So a file is the user's if it is
    named like a credential, wasn't shown at the start, and wasn't made since by a program.
    """

    def __init__(self, project: bytes, overlay: bytes | None, shown: list[bytes]) -> None:
        """`overlay` is a part of `project` that programs change without the supervisor."""
        self._project, self._overlay = project, overlay
        self._shown = dict.fromkeys(shown)

    def hides(self, path: bytes) -> bool:
        path = path.removesuffix(b" (deleted)")
        if not credential_names.candidates(os.fsdecode(path[len(self._project) :]).split("/")):
            return False
        return any(
            self._has_credential_name(each) and self._is_hosts(each) for each in upwards(path)
        )

    def add(self, path: bytes) -> None:
        """A program is about to make `path`."""
        if self._has_credential_name(path):
            self._shown[path] = None
            if len(self._shown) > MAX_SHOWN:
                del self._shown[next(iter(self._shown))]

    def forget(self, path: bytes) -> None:
        """A program has removed `path` or moved it away, so whatever comes there is new."""
        for each in [each for each in self._shown if below(each, path)]:
            if not os.path.lexists(each):
                del self._shown[each]

    def move(self, call: Call, old: bytes, new: bytes) -> None:
        """A program is about to move `old`, which may hold the user's credentials or its own."""
        is_folder = os.path.isdir(old) and not os.path.islink(old)
        if not (is_folder and (self._is_searched(old) or self._is_searched(new))):
            return
        arrivals = []
        for path in _candidates(old):
            if self._has_credential_name(path) and self._is_hosts(path):
                call.note = b"H" + path
                raise failure(errno.EBUSY)
            arrivals.append(new + path[len(old) :])
        for path in arrivals:
            if not os.path.lexists(path):
                self.add(path)

    def _is_in_project(self, path: bytes) -> bool:
        is_apart = self._overlay and below(path, self._overlay)
        return path != self._project and below(path, self._project) and not is_apart

    def _is_searched(self, folder: bytes) -> bool:
        return self._has_credential_name(folder + b"/.env")

    def _has_credential_name(self, path: bytes) -> bool:
        relative = os.fsdecode(path[len(self._project) + 1 :])
        return self._is_in_project(path) and credential_names.is_credential(relative)

    def _is_hosts(self, path: bytes) -> bool:
        try:
            mode = 0 if path in self._shown else os.lstat(path).st_mode
        except OSError:
            return False
        # A folder with the name of a file of variables is mostly a virtual environment.
        is_venv = credential_names.is_variables_file(os.fsdecode(os.path.basename(path)))
        return stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not is_venv)


def _candidates(top: bytes) -> Iterator[bytes]:
    """What may be a credential beneath `top`. If that is unknown, `mv` has to copy the folder."""
    pending, count = [os.fsdecode(top)], 0
    while pending:
        try:
            with os.scandir(folder := pending.pop()) as scan:
                is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        except OSError:
            raise failure(errno.EXDEV) from None
        if (count := count + len(is_folder)) > MAX_SEARCHED:
            raise failure(errno.EXDEV)
        pending += (f"{folder}/{name}" for name in is_folder if is_folder[name])
        for name in credential_names.candidates(is_folder):
            yield os.fsencode(f"{folder}/{name}")


class Ownership:
    """Tells the host's FIFOs and unix sockets from the sandbox's own.

    One of the host's leads to a running program, so a grant of its folder doesn't open it.
    Neither mounts nor, before ABI 9, Landlock can tell such a file from the others there.
    """

    def __init__(self, named: dict[bytes, bool], private: dict[bytes, bool]) -> None:
        """`named` has the files that the policy names, and whether for writing.

        The nearest of `private` says if a folder can hold nothing of the host's; b"" is the root.
        """
        self._named, self._private = named, private
        self._made: dict[tuple[int, int, int], None] = {}

    def record(self, entry: FolderEntry, began_ns: int) -> None:
        """Remember `entry`, which the supervisor began to make at `began_ns`."""
        status = os.lstat(entry.name, dir_fd=entry.folder.fd)
        born = birth_time(entry.folder.fd, os.fsdecode(entry.name))
        # One of the host's may have been moved here meanwhile, but it can't be made to look new.
        if began_ns - _CLOCK_SLACK <= (born or status.st_mtime_ns) <= time.time_ns():
            self._made[_identity(status, born)] = None
        if len(self._made) > MAX_OWN:
            del self._made[next(iter(self._made))]

    def is_private(self, real: bytes) -> bool:
        nearest = next((path for path in upwards(real) if path in self._private), b"")
        return self._private.get(nearest, False)

    def allows(self, found: FoundFile, *, writing: bool = False) -> bool:
        if found.real in self._named:
            return self._named[found.real] or not writing
        return self.is_private(found.real) or self.was_made(found)

    def was_made(self, found: FoundFile) -> bool:
        return _identity(os.fstat(found.fd), birth_time(found.fd, "")) in self._made


def _identity(status: os.stat_result, born: int | None) -> tuple[int, int, int]:
    """Inode numbers are used again. With no birth time, a socket's mtime is as steady."""
    return status.st_dev, status.st_ino, born or status.st_mtime_ns * stat.S_ISSOCK(status.st_mode)
