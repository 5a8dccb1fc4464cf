"""The private layer's folder, which the supervisor writes and the host reads.

A root is copied whole to `files/`, at its own absolute path. A second copy in `bases/` stays as
it is, so that the host can tell the sandbox's edits from the user's. The file `roots` lists the
roots, so one that is missing from `files/` has been deleted.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.paths import below, upwards
from ringfence.guest.supervisor.private.files import (
    is_real_folder,
    make_folders,
    remove,
    save,
    walk,
)
from ringfence.guest.supervisor.private.git_filter import GitFilter
from ringfence.guest.supervisor.private.protected import ProtectedPaths
from ringfence.guest.supervisor.view import READ, View

if TYPE_CHECKING:
    pass

MAX_ROOTS = 10_000
MAX_ENTRIES, MAX_BYTES = 10_000, 64 << 20  # in one root


class LayerStore:
    def __init__(
        self, folder: bytes, view: View, protected: ProtectedPaths, git: GitFilter
    ) -> None:
        self.folder, self.files, self.bases = folder, folder + b"/files", folder + b"/bases"
        self._view, self._protected, self._git = view, protected, git
        self.roots: set[bytes] = set()
        self.names = set(git.names)
        """The last name of each path at which programs may see something else than the host has."""
        os.makedirs(self.files, exist_ok=True)

    def original(self, real: bytes) -> bytes:
        return real[len(self.files) :] if below(real, self.files) else real

    def locate(self, shown: bytes) -> bytes | None:
        """Where `shown` is in the layer, if it is there."""
        for path in upwards(shown) if self.roots else ():
            if path in self._protected.grants:
                break
            if path in self.roots:
                return self.files + shown
        return None

    def entries(self, folder: bytes) -> dict[bytes, os.stat_result | None]:
        """The roots directly in one of the host's folders, with None for a deleted one."""
        found: dict[bytes, os.stat_result | None] = {}
        for root in self.roots if os.path.isdir(self.files + folder) else ():
            above, _, name = root.rpartition(b"/")
            if above == folder:
                is_there = os.path.lexists(self.files + root)
                found[name] = os.lstat(self.files + root) if is_there else None
        return found

    def looks_empty(self, folder: bytes) -> bool:
        """Whether the host has `folder`, and programs see nothing in it."""
        if not is_real_folder(folder) or any((own := self.entries(folder)).values()):
            return False
        with os.scandir(folder) as scan:
            return all(entry.name in own for entry in scan)

    def hold(self, root: bytes) -> bytes:
        """Have programs see a copy of `root`, and return the copy's path."""
        if root not in self.roots:
            if len(self.roots) >= MAX_ROOTS:
                raise failure(errno.EDQUOT)
            self.duplicate(root, self.files + root)
            self.duplicate(self.files + root, self.bases + root)
            self.set_roots(self.roots | {root})
        return self.files + root

    def release(self, root: bytes) -> None:
        """Have programs see the host's `root` again."""
        if root in self.roots:
            self.set_roots(self.roots - {root})
            remove(self.files + root)

    def fold(self, folder: bytes) -> None:
        """Make one root of one of the host's folders, keeping the changes within it."""
        inner = {root for root in self.roots if below(root, folder)}
        above = {each for root in inner for each in upwards(root) if below(each, folder)}
        above = above - inner | {folder}
        others = {each + b"/" + name for each in above for name in os.listdir(each)} - above - inner
        if len(others) >= MAX_ENTRIES or len(self.roots) >= MAX_ROOTS:
            raise failure(errno.EDQUOT)
        for each, top in itertools.product(above, (self.files, self.bases)):
            make_folders(top + each)
            os.chmod(top + each, os.stat(each).st_mode & 0o777 | 0o700)
            for left in {each + b"/" + name for name in os.listdir(top + each)} - above - inner:
                remove(top + left)  # by a root that has been released
        for path in others:
            self.duplicate(path, self.files + path)
            self.duplicate(self.files + path, self.bases + path)
        self.set_roots(self.roots - inner | {folder})

    def unfold(self, folder: bytes) -> None:
        """If a folded folder is there after all, programs use the host's again."""
        if folder not in self.roots or self._protected.root_of(folder, True):
            return
        copies = (self.files + folder, self.bases + folder)
        if all(map(is_real_folder, (folder, *copies))):
            inner = {folder + b"/" + name for copy in copies for name in os.listdir(copy)}
            if len(self.roots) + len(inner) <= MAX_ROOTS:
                self.set_roots(self.roots - {folder} | inner)

    def duplicate(self, source: bytes, copy: bytes) -> None:
        """Make `copy`, in the layer, the same as `source`, which may be absent."""
        os.umask(0o022)
        make_folders(os.path.dirname(copy))
        remove(copy)
        if os.path.lexists(source):
            self.copy(source, copy)

    def copy(self, source: bytes, target: bytes) -> None:
        size = 0
        for count, (path, found) in enumerate(walk(source)):
            size, new = size + found.st_size, target + path[len(source) :]
            if count >= MAX_ENTRIES or size > MAX_BYTES:
                raise failure(errno.EXDEV)
            if not (below(path, self.folder) or self._view.rights(path) & READ):
                continue  # It is hidden.
            if stat.S_ISDIR(found.st_mode):
                os.mkdir(new)
                os.chmod(new, found.st_mode & 0o777 | 0o700)
            elif stat.S_ISLNK(found.st_mode):
                os.symlink(os.readlink(path), new)
            elif stat.S_ISREG(found.st_mode):
                save(new, self._git.read(path), found.st_mode)
                os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))

    def set_roots(self, roots: set[bytes]) -> None:
        save(self.folder + b"/roots", b"\0".join(roots))
        self.roots = roots
        self.names = self._git.names | {root.rpartition(b"/")[2] for root in roots}
