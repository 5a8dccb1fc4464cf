"""Opens for a caller what Landlock has no rule for. The rest is left to the kernel."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import stat

from ringfence.launcher.supervisor import rewrite
from ringfence.launcher.supervisor.call import Call, Later, failure
from ringfence.launcher.supervisor.finder import CWD, Finder, Found, Spot
from ringfence.launcher.supervisor.terminals import Terminals
from ringfence.launcher.supervisor.view import DEVICE, READ, WRITE
from ringfence.linux.notify import CONTINUE

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_NAMELESS = os.O_TMPFILE & ~os.O_DIRECTORY
_MOST_LINKS = 8


class Opener:
    def __init__(self, finder: Finder, terminals: Terminals) -> None:
        self._finder, self._terminals = finder, terminals
        self._readers: dict[int, int] = {}  # by ticket: a FIFO that has yet to get a writer

    def open(self, call: Call, folder: int, address: int, flags: int, mode: int) -> int:
        finder, flags = self._finder, flags & 0x7FFFFFFF
        if flags & os.O_PATH:
            flags &= os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
        exclusive = flags & _EXCLUSIVE == _EXCLUSIVE
        follow = not (flags & os.O_NOFOLLOW or exclusive)
        spot = finder.spot(call, folder, call.text(address), follow)
        try:
            found = finder.find(call, spot, follow)
        except OSError as error:
            if error.errno == errno.ENOENT and flags & os.O_CREAT:
                return self._create(call, spot, flags, mode)
            if error.errno == errno.ELOOP and not spot.moved:
                return CONTINUE  # One of /proc's links, perhaps.
            raise
        if found.is_nameless and spot.moved and flags & WRITING:
            raise failure(errno.EACCES)
        if found.is_nameless:
            return self._reopen(call, found, flags) if spot.moved else CONTINUE
        if (terminal := self._terminals.open(found, flags)) is not None:
            return call.give(call.hold(terminal), flags)
        return self._existing(call, spot, found, flags, mode, place=folder != CWD)

    def _existing(
        self, call: Call, spot: Spot, found: Found, flags: int, mode: int, place: int
    ) -> int:
        finder, wanted = self._finder, READ | (WRITE if flags & WRITING else 0)
        rights = finder.rights(found.real)
        if rights & wanted != wanted and not rights & DEVICE:
            if wanted == READ and found.real in finder.view.passages and not flags & os.O_PATH:
                listing = os.open(finder.listing(found.real), os.O_RDONLY | os.O_DIRECTORY)
                return call.give(call.hold(listing), flags)
            if not (flags & os.O_PATH and finder.shows(found)):
                call.note = (b"r" if wanted == READ else b"w") + found.real
                raise failure(
                    errno.EACCES if finder.shows(found) or wanted != READ else errno.ENOENT
                )
        if flags & _EXCLUSIVE == _EXCLUSIVE:
            raise failure(errno.EEXIST)
        kind = stat.S_IFMT(os.fstat(found.fd).st_mode)
        if kind == stat.S_IFDIR and (not rights or found.real.startswith(b"/proc/")):
            finder.has_wandered = True
        if flags & os.O_PATH or (kind == stat.S_IFIFO and finder.view.is_whole(found.real)):
            # We can't hand over the first kind, nor wait as the kernel does for the second.
            return rewrite.repeat(call, place, found.real) if spot.moved else CONTINUE
        if rights & wanted != wanted:
            return CONTINUE
        if kind == stat.S_IFIFO:
            return self._fifo(call, found, flags)
        if kind not in (stat.S_IFREG, stat.S_IFDIR):
            return -errno.ELOOP if kind == stat.S_IFLNK else CONTINUE
        if flags & _NAMELESS:
            call.take_umask()
        return self._reopen(call, found, flags, mode)

    def _reopen(self, call: Call, found: Found, flags: int, mode: int = 0) -> int:
        ours = flags & ~(os.O_PATH | os.O_NOFOLLOW | os.O_CREAT) | os.O_NOCTTY
        try:
            # The holder of a lease on the file could otherwise keep us waiting.
            fd = call.hold(os.open(found.again, ours | os.O_NONBLOCK, mode & 0o1777))
        except PermissionError:
            call.note = (b"w" if flags & WRITING else b"r") + found.real
            raise
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        return call.give(fd, flags)

    def _fifo(self, call: Call, found: Found, flags: int) -> int:
        """Wait for the other end, which for a reader shows only when that writes or closes."""
        if flags & (os.O_NONBLOCK | os.O_RDWR):
            return self._reopen(call, found, flags)
        if flags & os.O_WRONLY:
            try:
                return self._reopen(call, found, flags)
            except OSError as error:
                raise (Later() if error.errno == errno.ENXIO else error) from None
        if call.ticket not in self._readers:
            self._readers[call.ticket] = os.open(found.again, os.O_RDONLY | os.O_NONBLOCK)
        poll = select.poll()
        poll.register(fd := self._readers[call.ticket], select.POLLIN)
        if not poll.poll(0):
            raise Later
        os.set_blocking(fd, True)
        return call.give(call.hold(self._readers.pop(call.ticket)), flags)

    def abandon(self, call: Call) -> None:
        """A call that had to wait is over."""
        if call.ticket in self._readers:
            os.close(self._readers.pop(call.ticket))

    def _create(self, call: Call, spot: Spot, flags: int, mode: int) -> int:
        finder = self._finder
        entry = finder.entry(call, spot)
        # A link that leads nowhere yet makes the file that it names.
        with contextlib.suppress(OSError):
            for _ in range(_MOST_LINKS * (not flags & (os.O_EXCL | os.O_NOFOLLOW))):
                text = os.readlink(entry.name, dir_fd=entry.folder.fd)
                entry = finder.entry(call, Spot(entry.folder.fd, text, True))
        if not finder.rights(entry.folder.real) & finder.rights(entry.real) & WRITE:
            call.note = b"w" + entry.real
            raise failure(errno.EACCES)
        call.take_umask()
        try:
            ours = flags | os.O_EXCL | os.O_NOCTTY
            fd = os.open(entry.name, ours, mode & 0o1777, dir_fd=entry.folder.fd)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise Later from None  # It has just been made, and has to be judged for what it is.
        return call.give(call.hold(fd), flags)
