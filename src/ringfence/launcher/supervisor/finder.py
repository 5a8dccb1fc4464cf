"""Follows a caller's path to a descriptor of our own, which can't change between check and use."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from typing import NamedTuple

from ringfence.launcher.supervisor import procfs
from ringfence.launcher.supervisor.call import Call, failure
from ringfence.launcher.supervisor.view import READ, View
from ringfence.linux import calls

CWD = calls.AT_FDCWD
_DESCRIPTOR = re.compile(rb"/(?:dev|proc/(?:self|thread-self))/fd/(\d{1,9})(?:/(.*))?", re.DOTALL)
_STANDARD = {
    b"/dev/stdin": b"/dev/fd/0",
    b"/dev/stdout": b"/dev/fd/1",
    b"/dev/stderr": b"/dev/fd/2",
}


class Spot(NamedTuple):
    """A path, as the supervisor is to follow it."""

    folder: int
    path: bytes  # if empty, `folder` is the thing itself
    moved: bool  # the caller's own call would arrive somewhere else


class Found(NamedTuple):
    fd: int  # O_PATH
    real: bytes

    @property
    def again(self) -> bytes:
        """A path to this very file, whatever has become of its name."""
        return b"/proc/self/fd/%d" % self.fd

    @property
    def is_nameless(self) -> bool:
        """Whether it is a pipe, a socket or a piece of memory."""
        is_memory = self.real.startswith(b"/memfd:") and not os.fstat(self.fd).st_nlink
        return is_memory or not self.real.startswith(b"/")


class Entry(NamedTuple):
    """A name in a folder, which may be free."""

    folder: Found
    name: bytes  # with any slash that followed it
    real: bytes


class Finder:
    def __init__(self, view: View, texts: dict[bytes, bytes], listings: bytes) -> None:
        """`texts` stand in for the host's files, and `listings` is a folder that only we write."""
        self.view = view
        self.has_wandered = False
        """A relative path may now start outside every zone."""
        self._texts, self._listings = texts, listings
        self._listed: dict[bytes, bytes] = {}  # the folder that stands in, to what it lists

    def spot(self, call: Call, folder: int, path: bytes, follow: bool = True) -> Spot:
        moved = False
        if not path.startswith(b"/"):
            start = self.descriptor(call, folder)
            if not path:
                raise failure(errno.ENOENT)
            if b".." not in path and self._is_ordinary(start.real):
                return Spot(start.fd, path, False)
            moved = start.real in self._listed
            path = self._listed.get(start.real, start.real) + b"/" + path
            if not path.startswith(b"/"):
                raise failure(errno.ENOTDIR)
        plain = b"/" + os.path.normpath(path).lstrip(b"/")
        if (match := _DESCRIPTOR.fullmatch(_STANDARD.get(plain, plain))) and (follow or match[2]):
            return Spot(self.descriptor(call, int(match[1])).fd, match[2] or b"", moved)
        if (text := self._texts.get(plain) or procfs.stand_in(plain)) is not None:
            fd = call.hold(calls.memfd_create(os.fsdecode(os.path.basename(plain))))
            os.write(fd, text)
            os.fchmod(fd, 0o444)
            return Spot(fd, b"", True)
        if own := procfs.as_callers(call, plain):
            return Spot(CWD, own, moved)
        if target := self.view.alias(plain):
            return Spot(CWD, target + b"/" * path.endswith(b"/"), True)
        return Spot(CWD, path, moved)

    def _is_ordinary(self, real: bytes) -> bool:
        return bool(self.view.rights(real)) and real not in self._listed

    def descriptor(self, call: Call, fd: int) -> Found:
        try:
            found = self._found(call, os.open(call.link(fd), os.O_PATH))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        call.confirm()
        return found

    def find(self, call: Call, spot: Spot, follow: bool) -> Found:
        if not spot.path:
            return self._found(call, os.dup(spot.folder))
        try:
            # The links in /proc would lead to the supervisor's own descriptors.
            return self._found(call, calls.resolve(spot.folder, spot.path, follow=follow))
        except FileNotFoundError:
            call.missed = b"r", spot.folder, spot.path
            raise

    def entry(self, call: Call, spot: Spot) -> Entry:
        bare = spot.path.rstrip(b"/")
        if not bare:
            raise failure(errno.EEXIST if spot.path else errno.EACCES)
        above, slash, name = bare.rpartition(b"/")
        try:
            folder = self.find(call, spot._replace(path=above + slash), True)
        except FileNotFoundError:
            call.missed = b"w", spot.folder, spot.path
            raise
        call.missed = None
        real = os.path.normpath(os.path.join(folder.real, name))
        return Entry(folder, name + b"/" * (bare != spot.path), real)

    def as_on_host(self, folder: int, path: bytes) -> bytes:
        """The path that a user would have to allow, for one in the sandbox's own folders."""
        if not path.startswith(b"/"):
            path = os.path.join(os.readlink(b"/proc/self/fd/%d" % folder), path)
        for expected, own in self.view.aliases.items():
            if path.startswith(own + b"/"):
                return expected + path[len(own) :]
        return path

    def _found(self, call: Call, fd: int) -> Found:
        return Found(call.hold(fd), os.readlink(b"/proc/self/fd/%d" % fd))

    def rights(self, real: bytes) -> int:
        if real.startswith(b"/proc/"):
            return READ if procfs.shows(real) else 0
        return self.view.rights(real)

    def shows(self, found: Found) -> bool:
        if found.real.startswith(b"/proc/"):
            return procfs.shows(found.real)
        return self.view.shows(found.real) or found.is_nameless

    def listing(self, real: bytes) -> bytes:
        """A folder with just the names that are shown in a passage or in /proc."""
        if real == b"/proc":
            names = procfs.entries()
        else:
            paths = self.view.entries(real)
            paths.update(path for path in self._texts if os.path.dirname(path) == real)
            names = {os.path.basename(path): os.path.isdir(path) for path in paths}
        known = (folder for folder, listed in self._listed.items() if listed == real)
        folder = next(known, b"%s/%d" % (self._listings, len(self._listed)))
        self._listed[folder], self.has_wandered = real, True
        os.makedirs(folder, exist_ok=True)
        present = set(os.listdir(folder))
        for name in present - names.keys():
            with contextlib.suppress(OSError):
                os.rmdir(folder + b"/" + name)
        for name in names.keys() - present:
            (os.mkdir if names[name] else os.mknod)(folder + b"/" + name)
        return folder
