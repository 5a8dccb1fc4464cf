"""The private layer: where the supervisor puts changes to protected files, such as git's hooks.

It exists where a sandbox writes a folder of the host's directly. A *root* is an outermost
protected path, such as `.vscode` or `.git/config`. At its first change a root is copied into the
layer, and from then on programs see only the copy. This module decides what a call copies.

Where the workspace is a subfolder of a checkout, each path that git changes in the *rest* of
that checkout becomes a root too. A folder that has to stay on the host is *folded* when it is
removed or moved: it becomes one root in place of those in it.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.paths import below
from ringfence.guest.supervisor.private.files import is_real_folder, save
from ringfence.guest.supervisor.private.git_filter import GitFilter
from ringfence.guest.supervisor.private.protected import ProtectedPaths
from ringfence.guest.supervisor.private.renames import Renames
from ringfence.guest.supervisor.private.store import LayerStore
from ringfence.guest.supervisor.view import READ, View

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import PrivateLayerPlan


class PrivateLayer:
    def __init__(self, plan: PrivateLayerPlan, view: View) -> None:
        self._view = view
        self.protected = ProtectedPaths(plan)
        self.git = GitFilter(plan)
        self.store = LayerStore(plan["folder"], view, self.protected, self.git)
        self.renames = Renames(view, self.protected, self.store, self.git)
        self._rename_calls, self._removal_calls = plan["renames"], plan["removals"]
        self._taken: list[bytes] = []  # the roots that the current call has added
        self._folded: list[bytes] = []  # the folders that it has folded
        self._has_begun = False
        os.close(os.open(self.store.folder + b"/offered", os.O_WRONLY | os.O_CREAT, 0o600))

    def begin(self) -> None:
        """Prepare for a run. The first one gets the changes that earlier sandboxes left held
        back.
        """
        if not self._has_begun:
            self._has_begun = True
            self._adopt_offered()

    def allows(self, real: bytes, is_folder: bool) -> bool:
        """Whether a program may change `real` itself."""
        if below(real, self.store.folder):
            return self.store.locate(self.store.original(real)) == real
        return not self.protected.root_of(real.removesuffix(b" (deleted)"), is_folder)

    def take(self, call: Call, shown: bytes, is_folder: bool, is_link: bool) -> bytes | None:
        """Copy up the root of `shown`, if it is protected, and return its path in the layer."""
        root, folds = self._wanted(call, shown, is_folder, is_link)
        if not root or not self._view.rights(shown) & READ:
            return None
        os.stat(os.path.dirname(root) + b"/.")
        try:
            if folds:
                self.store.fold(root)
                self._folded.append(root)
            else:
                self.store.hold(root)
                self._taken.append(root)
        except OSError as error:
            call.note = b"p" + root
            raise failure(errno.ENOSPC if error.errno == errno.ENOSPC else errno.EACCES) from None
        return self.store.files + shown

    def _wanted(
        self, call: Call, shown: bytes, is_folder: bool, is_link: bool
    ) -> tuple[bytes | None, bool]:
        """The root that a change to `shown` adds, if any, and whether that is a folder to fold."""
        store, protected = self.store, self.protected
        if protected.is_in_rest(shown):
            return self._wanted_in_rest(call, shown, is_folder)
        is_removed = is_folder and call.number in self._removal_calls
        removes_grant = is_removed and shown in protected.grants
        if removes_grant and protected.checkout and not store.looks_empty(shown):
            raise _not_empty(call)
        if store.locate(shown):
            return None, False
        if root := protected.root_of(shown, is_folder, is_link):
            return root, False
        is_fixed = is_removed and self._view.is_fixed(shown) and protected.written_around(shown)
        folds = bool(is_fixed) and store.looks_empty(shown) and not protected.has_grant(shown)
        return shown if folds else None, folds

    def _wanted_in_rest(
        self, call: Call, shown: bytes, is_folder: bool
    ) -> tuple[bytes | None, bool]:
        is_git, is_held = _is_by_git(call, shown), self.store.locate(shown)
        if is_held and not is_git:
            call.note = b"w" + shown
            raise failure(errno.EACCES)
        if is_held or not is_git or b"/.git/" in shown[len(self.protected.checkout) :].lower():
            return None, False
        if not is_real_folder(shown):
            return shown, False
        if not is_folder or not self._view.rights(shown) & READ:
            return None, False
        if call.number in self._removal_calls and not self.store.looks_empty(shown):
            raise _not_empty(call)
        goes = call.number in (*self._rename_calls, *self._removal_calls)
        return shown if goes and not self.protected.has_grant(shown) else None, True

    def conclude(self, succeeded: bool) -> None:
        """A call that failed has changed nothing, so what it copied up is dropped."""
        while self._taken:
            root = self._taken.pop()
            if not succeeded:
                self.store.release(root)
        while self._folded:
            self.store.unfold(self._folded.pop())

    def _claim(self, path: bytes, is_folder: bool, is_link: bool) -> bytes:
        """Copy up for a change that an earlier sandbox made, and return the path in the layer."""
        store, protected = self.store, self.protected
        is_open = protected.written_around(path) or protected.is_in_rest(path)
        if not is_open or protected.has_grant(path) or not self._view.rights(path) & READ:
            raise failure(errno.EACCES)
        if not store.locate(path):
            root = protected.root_of(path, is_folder, is_link) or path
            if os.path.realpath(above := os.path.dirname(root)) != above:
                raise failure(errno.ELOOP)
            os.stat(above + b"/.")
            if root == path and store.looks_empty(path):
                store.fold(path)
                self._folded.append(path)
            elif protected.has_grant(root) or any(below(each, root) for each in store.roots):
                raise failure(errno.EACCES)
            else:
                store.hold(root)
                self._taken.append(root)
        if os.path.realpath(above := os.path.dirname(store.files + path)) != above:
            raise failure(errno.ELOOP)
        return store.files + path

    def _adopt_offered(self) -> None:
        """Take over the held changes that this sandbox may see and change, before any program
        runs.

        The host writes them to the layer's file `offered`, and reads the paths that were taken
        from `adopted`. What fails stays in its pending set.
        """
        adopted, failed = set(), set()
        offered = self.store.folder + b"/offered"
        with contextlib.suppress(OSError, EOFError, ValueError), open(offered, "rb") as file:
            while True:
                path, stamp, *new = marshal.load(file)
                try:
                    self._adopt(path, stamp, *new)
                    adopted.add(path)
                except OSError:
                    failed.add(path)
                self.conclude(path not in failed)
        with contextlib.suppress(OSError):
            os.unlink(offered)
            if adopted - failed:
                save(self.store.folder + b"/adopted", b"\0".join(adopted - failed))

    def _adopt(
        self, path: bytes, stamp: object, kind: str, mode: int, data: bytes, time: int
    ) -> None:
        """Apply one held change, if the host's file still has `stamp`. With no `kind`, delete.

        The stamp is checked after the base has been copied.
        """
        copy = self._claim(path, kind == "folder", kind == "link")
        if stamp != _stamp(path):
            raise FileExistsError(path)
        if kind == "file":
            save(copy, data, mode)
            os.utime(copy, ns=(time, time))
        elif kind == "folder":
            os.makedirs(copy, mode | 0o700, exist_ok=True)
        else:
            with contextlib.suppress(FileNotFoundError):
                (os.rmdir if _stamp(copy) == "folder" else os.unlink)(copy)
            if kind == "link":
                os.symlink(data, copy)


def _not_empty(call: Call) -> OSError:
    """The error for git's attempt to remove each folder above a removed file. It is no denial."""
    call.note = b"p"  # With no path in it, this keeps `explain` from making a note of its own.
    return failure(errno.ENOTEMPTY)


def _is_by_git(call: Call, path: bytes) -> bool:
    """Whether git makes the call, or a merge driver for it.

    Any program could pass for git. That gains it nothing, since the change is held back.
    """
    name = os.path.basename(os.readlink(b"/proc/%d/exe" % call.thread))
    return name.partition(b"-")[0] == b"git" or os.path.basename(path).startswith(b".merge_file_")


def _stamp(path: bytes) -> object:
    if not os.path.lexists(path) or os.path.realpath(above := os.path.dirname(path)) != above:
        return None
    if is_real_folder(path):
        return "folder"
    found = os.lstat(path)
    return found.st_ino, found.st_ctime_ns
