"""Answers `open`: the supervisor opens the file, and gives the caller the descriptor.

It is needed where Landlock has no rule. Where the supervisor alone guards some paths, no open of
a file is left to the kernel, which would read the path again.
"""

from __future__ import annotations

import errno
import os
import select
import stat

from ringfence.guest.supervisor import tracing
from ringfence.guest.supervisor.call import Call, RetryLater, failure
from ringfence.guest.supervisor.kernel_files import Terminals, controlling
from ringfence.guest.supervisor.paths import CWD, FoundFile, ResolvedPath
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.view import DEVICE, READ, WRITE
from ringfence.linux.calls import libc
from ringfence.linux.notify import CONTINUE

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_SPLICE_NONBLOCK = 2
_NAMELESS = os.O_TMPFILE & ~os.O_DIRECTORY


class Opens:
    def __init__(
        self, resolver: PathResolver, terminals: Terminals, *, opens_all: bool = False
    ) -> None:
        """`opens_all` is for a sandbox in which the kernel allows some of what the view refuses."""
        self._resolver, self._terminals, self._opens_all = resolver, terminals, opens_all
        self._readers: dict[int, int] = {}  # by ticket: a FIFO that has yet to get a writer

    def open(self, call: Call, folder: int, address: int, flags: int, mode: int) -> int:
        flags &= 0x7FFFFFFF
        if flags & os.O_PATH:
            flags &= os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
        follow = not (flags & os.O_NOFOLLOW or flags & _EXCLUSIVE == _EXCLUSIVE)
        resolved = self._resolver.resolve(call, folder, call.text(address), follow)
        try:
            return self._open(call, resolved, flags, mode, follow, place=folder != CWD)
        except OSError:
            self._note_if_hidden(call, resolved, flags)
            raise

    def watch(self, call: Call, folder: int, address: int, flags: int) -> int:
        """Only report a hidden path, which a mount keeps closed."""
        self._note_if_hidden(call, self._resolver.resolve(call, folder, call.text(address)), flags)
        return CONTINUE

    def _note_if_hidden(self, call: Call, resolved: ResolvedPath, flags: int) -> None:
        if not flags & (os.O_DIRECTORY | os.O_PATH) and self._resolver.is_hidden(resolved.shown):
            call.note, call.missed = (b"H" if flags & WRITING else b"h") + resolved.shown, None

    def _open(
        self, call: Call, resolved: ResolvedPath, flags: int, mode: int, follow: bool, place: int
    ) -> int:
        resolver = self._resolver
        if flags & (WRITING | os.O_CREAT):
            resolved = resolver.for_writing(call, resolved, is_folder=bool(flags & _NAMELESS))
        try:
            found = resolver.find(call, resolved, follow)
        except FileNotFoundError:
            if flags & os.O_CREAT:
                return self._create(call, resolved, flags, mode)
            raise
        if found.is_nameless:
            return (
                self._reopen(call, found, flags) if resolved.moved or self._opens_all else CONTINUE
            )
        if (terminal := self._terminals.open(found, flags)) is not None:
            return call.give(call.hold(terminal), flags)
        return self._existing(call, resolved, found, flags, mode, place)

    def _existing(
        self,
        call: Call,
        resolved: ResolvedPath,
        found: FoundFile,
        flags: int,
        mode: int,
        place: int,
    ) -> int:
        resolver, wanted = self._resolver, READ | (WRITE if flags & WRITING else 0)
        status = os.fstat(found.fd)
        kind, rights = stat.S_IFMT(status.st_mode), resolver.rights(found.real)
        if wanted & WRITE and not resolver.may_write(found.real, is_folder=kind == stat.S_IFDIR):
            rights &= ~WRITE
        if rights & wanted != wanted and not rights & DEVICE:
            if wanted == READ and found.real in resolver.view.ancestors and not flags & os.O_PATH:
                listing = os.open(resolver.listing(found.real), os.O_RDONLY | os.O_DIRECTORY)
                return call.give(call.hold(listing), flags)
            if not (flags & os.O_PATH and resolver.shows(found)):
                call.note = (b"r" if wanted == READ else b"w") + found.real
                raise failure(
                    errno.EACCES if resolver.shows(found) or wanted != READ else errno.ENOENT
                )
        if flags & _EXCLUSIVE == _EXCLUSIVE:
            raise failure(errno.EEXIST)
        if kind == stat.S_IFDIR and (not rights or found.real.startswith(b"/proc/")):
            resolver.may_start_outside = True
        is_plain_fifo = kind == stat.S_IFIFO and resolver.view.is_whole(found.real)
        if flags & os.O_PATH or (is_plain_fifo and not self._opens_all):
            # An O_PATH descriptor can't be handed over, and the kernel waits for a FIFO better.
            return tracing.repeat(call, place, found.real) if resolved.moved else CONTINUE
        if kind == stat.S_IFLNK:
            return -errno.ELOOP
        if kind == stat.S_IFIFO:
            if self._opens_all and not resolver.ownership.allows(found, writing=wanted != READ):
                call.note = (b"r" if wanted == READ else b"w") + found.real
                raise failure(errno.EACCES)
            return self._fifo(call, found, flags)
        if kind not in (stat.S_IFREG, stat.S_IFDIR):
            return self._device(call, resolved, found, flags)
        if flags & _NAMELESS:
            call.take_umask()
        elif wanted == READ:
            found = resolver.stand_in(found)
        elif not flags & os.O_WRONLY and resolver.is_masked_log(found):
            return -errno.EACCES  # Git only appends to one, and a reader would get its token.
        return self._reopen(call, found, flags, mode)

    def _device(self, call: Call, resolved: ResolvedPath, found: FoundFile, flags: int) -> int:
        if not (resolved.moved or self._opens_all):
            return CONTINUE
        if found.real == b"/dev/tty":  # For the supervisor, that is another terminal.
            found = FoundFile(call.hold(os.open(controlling(call), os.O_PATH)), b"")
        return self._reopen(call, found, flags)

    def _reopen(self, call: Call, found: FoundFile, flags: int, mode: int = 0) -> int:
        ours = flags & ~(os.O_PATH | os.O_NOFOLLOW | os.O_CREAT) | os.O_NOCTTY
        try:
            # The holder of a lease on the file could otherwise block the supervisor.
            fd = call.hold(os.open(found.fd_path, ours | os.O_NONBLOCK, mode & 0o1777))
        except PermissionError:
            call.note = (b"w" if flags & WRITING else b"r") + found.real
            raise
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        return call.give(fd, flags)

    def _fifo(self, call: Call, found: FoundFile, flags: int) -> int:
        """Wait for the other end, without blocking."""
        if flags & (os.O_NONBLOCK | os.O_RDWR):
            return self._reopen(call, found, flags)
        if flags & os.O_WRONLY:
            try:
                return self._reopen(call, found, flags)
            except OSError as error:
                raise (RetryLater() if error.errno == errno.ENXIO else error) from None
        if call.ticket not in self._readers:
            self._readers[call.ticket] = os.open(found.fd_path, os.O_RDONLY | os.O_NONBLOCK)
        poll = select.poll()
        poll.register(fd := self._readers[call.ticket], select.POLLIN)
        if not (poll.poll(0) or _has_writer(call, fd)):
            raise RetryLater
        os.set_blocking(fd, True)
        return call.give(call.hold(self._readers.pop(call.ticket)), flags)

    def abandon(self, call: Call) -> None:
        """Close the FIFO that was kept for a call whose wait is over."""
        if call.ticket in self._readers:
            os.close(self._readers.pop(call.ticket))

    def _create(self, call: Call, resolved: ResolvedPath, flags: int, mode: int) -> int:
        resolver = self._resolver
        entry = resolver.entry(call, resolved)
        if not (resolver.rights(entry.folder.real) & WRITE and resolver.may_write(entry.real)):
            call.note = b"w" + entry.real
            raise failure(errno.EACCES)
        call.take_umask()
        resolver.note_made(entry)
        try:
            ours = flags | os.O_EXCL | os.O_NOCTTY
            fd = os.open(entry.name, ours, mode & 0o1777, dir_fd=entry.folder.fd)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise RetryLater from None  # Another process has just made it, so check what it is.
        return call.give(call.hold(fd), flags)


def _has_writer(call: Call, fifo: int) -> bool:
    """`tee` takes nothing from a FIFO, and reports its end only if nobody could write."""
    sink = [call.hold(end) for end in os.pipe()][1]
    return bool(libc.tee(fifo, sink, 1, _SPLICE_NONBLOCK))
