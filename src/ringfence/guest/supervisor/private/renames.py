"""Renames and removals of folders where the supervisor keeps a private layer.

Roots move with the folders around them, and no rename may put a protected file on the host. The
layer's file `moved` lists where files went that left the written folders, for the host to save.

Git replaces a config or an index by renaming a lock file, and that is when the host's own is
brought up to date: with the harmless settings, and without the skipping of hidden files. Other
settings stay in the layer, and so do the steps of a rebase if one of them runs a command.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import TYPE_CHECKING, Callable  # noqa: UP035

from ringfence.git import config, index, steps
from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.paths import FolderEntry, below, upwards
from ringfence.guest.supervisor.private.files import (
    is_real_folder,
    make_folders,
    read_file,
    remove,
    save,
    update,
    walk,
)
from ringfence.guest.supervisor.private.git_filter import GitFilter
from ringfence.guest.supervisor.private.protected import ProtectedPaths, in_git
from ringfence.guest.supervisor.private.store import LayerStore
from ringfence.guest.supervisor.view import View

if TYPE_CHECKING:
    pass

MAX_MOVES = 10_000
MAX_SEARCHED = 100_000  # entries of a folder that is moved
_NO_REPLACE, _EXCHANGE = 1, 2


class Renames:
    def __init__(
        self, view: View, protected: ProtectedPaths, store: LayerStore, git: GitFilter
    ) -> None:
        self._view, self._protected, self._store, self._git = view, protected, store, git
        self._removed = store.folder + b"/removed"
        self._restorable: dict[bytes, set[bytes]] = {}  # by folder, the roots that went with it
        self._moved: set[bytes] = set()

    def rename(self, old: bytes, new: bytes, move: Callable[[], None], flags: int) -> None:
        """Rename between two real paths, for which `move` asks the kernel."""
        self._note_move(old, new)
        self._follow_logs(old, new)
        if flags & _EXCHANGE:
            self._follow_logs(new, old)
            if os.path.islink(new) and self._protected.root_of(old, False, True):
                raise failure(errno.EINVAL)
        if below(old, self._store.files) != below(new, self._store.files):
            return self._cross(old, new, flags)
        if below(old, self._store.files):
            return move()
        self._check_move(old, new)
        if flags & _EXCHANGE:
            self._check_move(new, old)
            if any(below(root, old) or below(root, new) for root in self._store.roots):
                raise failure(errno.EINVAL)
        elif not flags and old != new and is_real_folder(old):
            self.vacate(new)
        move()
        if moved := {root for root in self._store.roots if below(root, old) and old != new}:
            for top in (self._store.files, self._store.bases):
                make_folders(os.path.dirname(top + new))
                remove(top + new)
                os.rename(top + old, top + new)
            self._store.set_roots(
                self._store.roots - moved | {new + root[len(old) :] for root in moved}
            )

    def _follow_logs(self, old: bytes, new: bytes) -> None:
        try:
            self._git.follow(old, new)
        finally:
            self._store.names |= self._git.names

    def _note_move(self, old: bytes, new: bytes) -> None:
        """Record where a file of the host's goes when it leaves the written folders.

        A rename that fails counts too, since `mv` then copies. `mv` tries a folder's own name
        first.
        """
        if (
            self._protected.written_around(new)
            or below(new, self._store.files)
            or len(self._moved) >= MAX_MOVES
        ):
            return
        is_written = self._protected.written_around(self._store.original(old))
        is_the_hosts = is_written or not self._moved.isdisjoint(upwards(old))
        places = [new] if is_the_hosts and not is_real_folder(new) else []
        if self._moved and not is_the_hosts and is_real_folder(old):
            places = [new + path[len(old) :] for path in self._moved if below(path, old)]
        for place in places[: MAX_MOVES - len(self._moved)]:
            if self._moved.isdisjoint(upwards(place)):
                self._add_move(place)

    def _add_move(self, path: bytes) -> None:
        self._moved.add(path)
        for expected, own in self._view.aliases.items():
            path = expected + path[len(own) :] if below(path, own) else path
        with contextlib.suppress(OSError), open(self._store.folder + b"/moved", "ab") as file:
            file.write(path + b"\0")

    def _cross(self, old: bytes, new: bytes, flags: int) -> None:
        """Move into or out of the layer, which may be on another file system."""
        if flags & _EXCHANGE:
            raise failure(errno.EINVAL)
        if flags & _NO_REPLACE and os.path.lexists(new):
            raise failure(errno.EEXIST)
        if any(below(root, old) for root in self._store.roots):
            raise failure(errno.EXDEV)
        self._check_move(old, new)
        spare = b"%s/.ringfence-%s" % (os.path.dirname(new), os.urandom(6).hex().encode())
        try:
            self._store.copy(old, spare)
            os.rename(spare, new)
        finally:
            remove(spare)
        remove(old)

    def _check_move(self, old: bytes, new: bytes) -> None:
        """Refuse to move a folder if that would plant a protected file or unmask a token.

        `mv` then copies it, and each file is judged by itself.
        """
        is_inside = self._protected.written_around(old) and not below(old, self._store.files)
        matters = any(self._protected.holds(path) or in_git(path) for path in (old, new))
        matters = matters or self._protected.written_around(old) != self._protected.written_around(
            new
        )
        if not is_real_folder(old) or (is_inside and not matters):
            return
        for count, (path, found) in enumerate(walk(old)):
            target = new + path[len(old) :]
            kind = stat.S_ISDIR(found.st_mode), stat.S_ISLNK(found.st_mode)
            plants = self._protected.root_of(target, *kind) and not self._protected.root_of(
                path, *kind
            )
            unmasks = self._git.is_config(path) and not self._git.is_config(target)
            if plants or (unmasks and is_inside) or count > MAX_SEARCHED:
                raise failure(errno.EXDEV)

    def vacate(self, folder: bytes) -> None:
        """Before a folder of the host's is removed, remove the roots that were deleted in it."""
        if not (own := self._store.entries(folder)):
            return
        if any(own.values()) or not own.keys() >= set(os.listdir(folder)):
            raise failure(errno.ENOTEMPTY)
        for root in (folder + b"/" + name for name in own):
            if os.path.lexists(root) and b"/.git/" not in root.lower() + b"/":
                self._store.duplicate(root, self._removed + root)
                self._restorable.setdefault(folder, set()).add(root)
            remove(root)
            self._store.release(root)

    def refill(self, folder: bytes) -> None:
        """A folder that `vacate` emptied is back, so the host gets its own roots back.

        Programs see them as deleted. When git makes them again, as it does after a switch of
        branch, that is then no change.
        """
        self._store.unfold(self._store.original(folder))
        for root in self._restorable.pop(folder, ()):
            with contextlib.suppress(OSError):
                self._store.copy(self._removed + root, root)
                remove(self._store.hold(root))

    def replace_git_file(self, lock: FolderEntry, path: bytes) -> bool:
        """Do what renaming `lock` to `path` stands for, if that is a file that is filtered."""
        store, protected = self._store, self._protected
        tree = protected.written_around(path)
        is_config = self._git.is_config(path) and protected.root_of(path, False) == path
        name = os.fsdecode(b"/".join(path.split(b"/")[-2:]))
        is_steps = name in steps.HARMLESS_LINES and protected.root_of(path, False) == path
        if not tree or not (is_config or is_steps or path in self._git.skipped):
            return False
        if store.locate(os.path.dirname(path)) or any(map(os.path.islink, (lock.real, path))):
            return False
        try:
            if is_config:
                self._merge_config(path, read_file(lock.real), tree)
            elif is_steps:
                if not steps.runs_nothing(name, data := read_file(lock.real)):
                    return False
                update(path, data)
                store.release(path)
            else:
                shown_ns = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
                data = index.unskip(
                    read_file(lock.real), self._git.skipped[path], read_file(path), shown_ns
                )
                update(path, data)
        except ValueError:
            return False
        os.unlink(lock.name, dir_fd=lock.folder.fd)
        return True

    def _merge_config(self, path: bytes, theirs: bytes, tree: bytes) -> None:
        store, host = self._store, read_file(path)
        base = read_file(store.bases + path) if path in store.roots else config.mask(host)
        folder = os.fsdecode(os.path.dirname(path))
        safe, whole, *_ = config.merge(base, theirs, host, folder=folder, tree=os.fsdecode(tree))
        if safe != host or not os.path.exists(path):
            update(path, safe)
        if safe == whole:
            return store.release(path)
        save(store.hold(path), config.mask(whole))
        save(store.bases + path, config.mask(safe))
