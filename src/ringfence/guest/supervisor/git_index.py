"""Has the supervisor keep git taking hidden files as unchanged, whatever git does to its index.

In an overlay, git's own index has the skip-worktree bits, and `git read-tree` writes one without
them. Two commands would rewrite a hidden file despite the bits, so each is given a special
index. `sparse-checkout` gets one without skip-worktree, which it would take for its own work.
`reset --hard` (which `stash` runs) gets one without the staged edits, which are put back in the
index that it writes. A program that only pretends to be one of those gains nothing.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat

from ringfence.git import index
from ringfence.git.objects import MAX_PACKS, Objects
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.view import READ
from ringfence.linux import calls, proc

_NOT_JUST_READING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_PATH
_UNDER_WAY = frozenset((b"--abort", b"--continue", b"--quit", b"--skip", b"--edit-todo"))
_MOST_RESETS = 16  # at once
_MOST_LISTED = 16 * MAX_PACKS


class GitIndexes:
    def __init__(
        self, resolver: PathResolver, known: dict[bytes, tuple[tuple[bytes, ...], bool]]
    ) -> None:
        """`known` has, by shown path, an index's hidden paths and whether it is in an overlay."""
        self._resolver, self._known = resolver, known
        # By index and for each `reset --hard`, the entries to put back.
        self._staged: dict[tuple[bytes, int], index.Entries] = {}
        self._let_start = 0  # the last rebase or merge, which mustn't be stopped half-way

    def open(self, call: Call, folder: int, address: int, flags: int) -> int | None:
        """Answer the call, if it opens an index for one of the two commands."""
        if flags & _NOT_JUST_READING or not (path := call.text(address)).endswith(b"index"):
            return None
        if (shown := self._resolver.resolve(call, folder, path).shown) not in self._known:
            return None
        if _may_stash(words := _words(call)) and call.thread != self._let_start:
            self._refuse_if_staged(call, shown)
            self._let_start = call.thread
        if not ((resets := _resets(words)) or b"sparse-checkout" in words):
            return None
        self._staged.pop((shown, call.thread), None)
        try:
            data, status = _load(self._open(call, shown))
            if resets:
                data = self._unstaged(call, shown, data)
            else:
                data = index.assume_unchanged(data, self._known[shown][0])
        except (ValueError, OverflowError, OSError):
            return None
        _write(fd := call.hold(calls.memfd_create("index")), data, status)
        return call.give(fd, flags)

    def mark(self, call: Call, folder: int, path: bytes) -> None:
        """Amend the file at `path`, which is about to be renamed, if it is an index's lock."""
        if not path.endswith(b"index.lock"):
            return
        resolver = self._resolver
        resolved = resolver.resolve(call, folder, path, False)
        if (shown := resolved.shown.removesuffix(b".lock")) not in self._known:
            return
        hidden, in_overlay = self._known[shown]
        staged = self._staged.get((shown, call.thread), {})
        staged = staged if staged and _resets(_words(call)) else {}
        if not (staged or in_overlay):
            return
        lock = resolver.find(call, resolved, False)
        if not (resolver.may_write(lock.real) and stat.S_ISREG(os.fstat(lock.fd).st_mode)):
            return
        fd = call.hold(os.open(lock.fd_path, os.O_RDWR | os.O_NONBLOCK))
        written, status = _load(fd)
        data = index.replace(written, staged)  # If this fails, so must the rename.
        with contextlib.suppress(ValueError):
            data = index.skip(data, hidden) if in_overlay else data
        if data != written:
            _write(fd, data, status)

    def _refuse_if_staged(self, call: Call, shown: bytes) -> None:
        """Refuse a rebase or merge, whose autostash would fail over a hidden file's staged edit."""
        try:
            ours, _ = self._differences(call, shown, _load(self._open(call, shown))[0])
        except (ValueError, OverflowError, OSError):
            return
        if ours:
            top = self._resolver.shown(self._resolver.descriptor(call, CWD).real)
            call.note = b"H" + os.path.join(top, min(ours))
            raise failure(errno.EACCES)

    def _unstaged(self, call: Call, shown: bytes, data: bytes) -> bytes:
        """The index `data` with its hidden files as HEAD has them. The edits are remembered."""
        ours, heads = self._differences(call, shown, data)
        data = index.skip(index.replace(data, heads), self._known[shown][0])
        self._staged = {k: v for k, v in self._staged.items() if os.path.exists(f"/proc/{k[1]}")}
        if len(self._staged) >= _MOST_RESETS:
            raise failure(errno.EAGAIN)
        self._staged[shown, call.thread] = ours
        return data

    def _differences(
        self, call: Call, shown: bytes, data: bytes
    ) -> tuple[index.Entries, index.Entries]:
        """The hidden files' entries that differ: in the index `data`, and at HEAD."""

        def read(path: bytes, size: int, offset: int) -> bytes:
            try:
                return os.pread(self._open(call, path), size, offset)
            except FileNotFoundError:
                return b""
            finally:
                call.release()

        def names(path: bytes) -> list[bytes]:
            with os.scandir(self._open(call, path)) as scan:
                return [os.fsencode(each.name) for each in itertools.islice(scan, _MOST_LISTED)]

        hidden = self._known[shown][0]
        objects = Objects(os.path.dirname(shown), index.id_size(data), read, names)
        return index.differences(data, hidden, objects.at_head(hidden))

    def _open(self, call: Call, path: bytes) -> int:
        """A file or folder that the caller could read too."""
        resolver = self._resolver
        found = resolver.find(call, resolver.resolve(call, CWD, path), True)
        is_plain = stat.S_IFMT(os.fstat(found.fd).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
        if not (is_plain and resolver.rights(found.real) & READ):
            raise failure(errno.EACCES)
        return call.hold(os.open(resolver.stand_in(found).fd_path, os.O_RDONLY | os.O_NONBLOCK))


def _words(call: Call) -> list[bytes]:
    return proc.read(f"{call.thread}/cmdline").split(b"\0")[1:]


def _resets(words: list[bytes]) -> bool:
    return b"reset" in words and b"--hard" in words


def _may_stash(words: list[bytes]) -> bool:
    """Whether they start a rebase or a merge, which git mostly refuses with staged edits."""
    while words and words[0].startswith(b"-"):
        words = words[2 if words[0] in (b"-c", b"-C") else 1 :]
    return words[:1] in ([b"rebase"], [b"merge"]) and _UNDER_WAY.isdisjoint(words)


def _load(fd: int) -> tuple[bytes, os.stat_result]:
    status = os.fstat(fd)
    return os.pread(fd, min(status.st_size, index.MAX_SIZE + 1), 0), status


def _write(fd: int, data: bytes, like: os.stat_result) -> None:
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
        file.truncate()
        file.seek(0)
    os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))  # Git goes by an index's time.
