"""Opens for a caller what Landlock has no rule for. The rest is left to the kernel.

Where the supervisor alone guards some paths, it leaves no open of a file to the kernel, which
would read the path again.
"""

from __future__ import annotations

import errno
import os
import select
import stat

from ringfence.guest.supervisor import tracing
from ringfence.guest.supervisor.call import Call, Later, failure
from ringfence.guest.supervisor.kernel_files import Terminals, controlling
from ringfence.guest.supervisor.paths import CWD, Found, Spot
from ringfence.guest.supervisor.resolution import Finder
from ringfence.guest.supervisor.view import DEVICE, READ, WRITE
from ringfence.linux.calls import libc
from ringfence.linux.notify import CONTINUE

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_SPLICE_NONBLOCK = 2
_NAMELESS = os.O_TMPFILE & ~os.O_DIRECTORY


class Opener:
    def __init__(self, finder: Finder, terminals: Terminals, *, guards: bool = False) -> None:
        """With `guards`, the kernel would allow some of what the view refuses."""
        self._finder, self._terminals, self._guards = finder, terminals, guards
        self._readers: dict[int, int] = {}  # by ticket: a FIFO that has yet to get a writer

    def open(self, call: Call, folder: int, address: int, flags: int, mode: int) -> int:
        flags &= 0x7FFFFFFF
        if flags & os.O_PATH:
            flags &= os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
        follow = not (flags & os.O_NOFOLLOW or flags & _EXCLUSIVE == _EXCLUSIVE)
        spot = self._finder.spot(call, folder, call.text(address), follow)
        try:
            return self._open(call, spot, flags, mode, follow, place=folder != CWD)
        except OSError:
            self._note_if_hidden(call, spot, flags)
            raise

    def watch(self, call: Call, folder: int, address: int, flags: int) -> int:
        """Only tell of a hidden path, which a mount keeps closed."""
        self._note_if_hidden(call, self._finder.spot(call, folder, call.text(address)), flags)
        return CONTINUE

    def _note_if_hidden(self, call: Call, spot: Spot, flags: int) -> None:
        if not flags & (os.O_DIRECTORY | os.O_PATH) and self._finder.is_hidden(spot.shown):
            call.note, call.missed = (b"H" if flags & WRITING else b"h") + spot.shown, None

    def _open(self, call: Call, spot: Spot, flags: int, mode: int, follow: bool, place: int) -> int:
        finder = self._finder
        if flags & (WRITING | os.O_CREAT):
            spot = finder.for_writing(call, spot, is_folder=bool(flags & _NAMELESS))
        try:
            found = finder.find(call, spot, follow)
        except FileNotFoundError:
            if flags & os.O_CREAT:
                return self._create(call, spot, flags, mode)
            raise
        if found.is_nameless:
            return self._reopen(call, found, flags) if spot.moved or self._guards else CONTINUE
        if (terminal := self._terminals.open(found, flags)) is not None:
            return call.give(call.hold(terminal), flags)
        return self._existing(call, spot, found, flags, mode, place)

    def _existing(
        self, call: Call, spot: Spot, found: Found, flags: int, mode: int, place: int
    ) -> int:
        finder, wanted = self._finder, READ | (WRITE if flags & WRITING else 0)
        status = os.fstat(found.fd)
        kind, rights = stat.S_IFMT(status.st_mode), finder.rights(found.real)
        if wanted & WRITE and not finder.may_write(found.real, is_folder=kind == stat.S_IFDIR):
            rights &= ~WRITE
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
        if kind == stat.S_IFDIR and (not rights or found.real.startswith(b"/proc/")):
            finder.has_wandered = True
        is_plain_fifo = kind == stat.S_IFIFO and finder.view.is_whole(found.real)
        if flags & os.O_PATH or (is_plain_fifo and not self._guards):
            # We can't hand over the first kind, nor wait as the kernel does for the second.
            return tracing.repeat(call, place, found.real) if spot.moved else CONTINUE
        if kind == stat.S_IFLNK:
            return -errno.ELOOP
        if kind == stat.S_IFIFO:
            if self._guards and not finder.ownership.allows(found, writing=wanted != READ):
                call.note = (b"r" if wanted == READ else b"w") + found.real
                raise failure(errno.EACCES)
            return self._fifo(call, found, flags)
        if kind not in (stat.S_IFREG, stat.S_IFDIR):
            return self._device(call, spot, found, flags)
        if flags & _NAMELESS:
            call.take_umask()
        elif wanted == READ:
            found = finder.stand_in(found)
        elif not flags & os.O_WRONLY and finder.is_masked_log(found):
            return -errno.EACCES  # Git only appends to one, and a reader would get its token.
        return self._reopen(call, found, flags, mode)

    def _device(self, call: Call, spot: Spot, found: Found, flags: int) -> int:
        if not (spot.moved or self._guards):
            return CONTINUE
        if found.real == b"/dev/tty":  # For us, that is another terminal.
            found = Found(call.hold(os.open(controlling(call), os.O_PATH)), b"")
        return self._reopen(call, found, flags)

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
        """Wait for the other end, without blocking."""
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
        if not (poll.poll(0) or _has_writer(call, fd)):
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
        if not (finder.rights(entry.folder.real) & WRITE and finder.may_write(entry.real)):
            call.note = b"w" + entry.real
            raise failure(errno.EACCES)
        call.take_umask()
        finder.note_made(entry)
        try:
            ours = flags | os.O_EXCL | os.O_NOCTTY
            fd = os.open(entry.name, ours, mode & 0o1777, dir_fd=entry.folder.fd)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise Later from None  # It has just been made, and has to be judged for what it is.
        return call.give(call.hold(fd), flags)


def _has_writer(call: Call, fifo: int) -> bool:
    """`tee` takes nothing from a FIFO, and reports its end only if nobody could write."""
    sink = [call.hold(end) for end in os.pipe()][1]
    return bool(libc.tee(fifo, sink, 1, _SPLICE_NONBLOCK))
