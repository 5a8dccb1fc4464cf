"""The private layer: where changes to protected files go when a folder is written directly.

A *root* is the outermost protected path, such as `.vscode` or `.git/config`. At its first change
a root is copied whole to `files/`, at its own absolute path, and from then on programs see only
the copy. A second copy in `bases/` stays as it is, by which the host tells the sandbox's edits from
the user's. The file `roots` lists them, so a root that is missing from `files/` has been deleted.
The file `moved` lists where files went that left the written folders, for the host to save them.

Where the workspace is a subfolder of a checkout, each path that git changes in the *rest* of that
checkout becomes a root too. A folder that has to stay on the host is *folded* when it is removed or
moved: it becomes one root in place of those in it.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, Callable  # noqa: UP035

from ringfence.guest.supervisor import inherited
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.git_filter import GitFilter, save
from ringfence.guest.supervisor.paths import below, upwards
from ringfence.guest.supervisor.view import READ, View

MAX_ROOTS = 10_000
MAX_MOVES = 10_000
MAX_ENTRIES, MAX_BYTES = 10_000, 64 << 20  # in one root
MAX_SEARCHED = 100_000  # entries of a folder that is moved
_NO_REPLACE, _EXCHANGE = 1, 2
# A submodule's name may have slashes, so its git folder may be at any depth here.
_IN_MODULES = re.compile(rb"\.git/(?:worktrees/[^/]+/)?modules/", re.I)


class PrivateLayer:
    def __init__(self, plan: dict[str, Any], view: View) -> None:
        self._view = view
        self._folder: bytes = plan["folder"]
        self._files: bytes = self._folder + b"/files"
        self.bases: bytes = self._folder + b"/bases"
        self._grants: dict[bytes, bool] = plan["grants"]  # whether each is written directly
        self._workspace: bytes = plan["workspace"]
        self._checkout: bytes = plan["checkout"]
        self._renames, self._removals = plan["renames"], plan["removals"]  # calls, by number
        self._known = {path.lower() for path in plan["known"]}
        self._above_known = {above for path in self._known for above in upwards(path)}
        self._rule, self._holder = (
            re.compile(plan[key], re.I | re.S) for key in ("rule", "holder")
        )
        self.roots: set[bytes] = set()
        self._removed = self._folder + b"/removed"
        self._restorable: dict[bytes, set[bytes]] = {}  # by folder, the roots that went with it
        self._moved: set[bytes] = set()
        self._taken: list[bytes] = []  # during this call
        self._folded: list[bytes] = []  # likewise
        self._has_begun = False
        self.git = GitFilter(plan, self)
        self.names = self.git.names
        """The last name of each path at which programs may see other than the host has."""
        os.makedirs(self._files, exist_ok=True)
        os.close(os.open(self._folder + b"/offered", os.O_WRONLY | os.O_CREAT, 0o600))

    def begin(self) -> None:
        """A run is about to start. The first one gets what earlier sandboxes left held back."""
        if not self._has_begun:
            self._has_begun = True
            inherited.adopt(self, self._folder)

    def claim(self, path: bytes, is_folder: bool, is_link: bool) -> bytes:
        """Copy up for a change that an earlier sandbox made, and return the path in the layer."""
        is_open = self.written_around(path) or self._is_in_rest(path)
        if not is_open or self._has_grant(path) or not self._view.rights(path) & READ:
            raise failure(errno.EACCES)
        if not self.locate(path):
            root = self.root_of(path, is_folder, is_link) or path
            if os.path.realpath(above := os.path.dirname(root)) != above:
                raise failure(errno.ELOOP)
            os.stat(above + b"/.")
            if root == path and self._looks_empty(path):
                self._fold(path)
            elif self._has_grant(root) or any(below(each, root) for each in self.roots):
                raise failure(errno.EACCES)
            else:
                self.hold(root)
                self._taken.append(root)
        if os.path.realpath(above := os.path.dirname(self._files + path)) != above:
            raise failure(errno.ELOOP)
        return self._files + path

    def original(self, real: bytes) -> bytes:
        return real[len(self._files) :] if below(real, self._files) else real

    def locate(self, shown: bytes) -> bytes | None:
        """Where `shown` is in the layer, if it is there."""
        for path in upwards(shown) if self.roots else ():
            if path in self._grants:
                break
            if path in self.roots:
                return self._files + shown
        return None

    def written_around(self, path: bytes) -> bytes | None:
        """The grant that `path` is in, if that is written directly."""
        grant = next((each for each in upwards(path) if each in self._grants), None)
        return grant if grant and self._grants[grant] else None

    def root_of(self, path: bytes, is_folder: bool, is_link: bool = False) -> bytes | None:
        """None unless the host's `path` is protected. What the policy names itself is not."""
        if not (grant := self.written_around(path)):
            return None
        ends = [match.end() for match in self._rule.finditer(path)]
        ends += [len(each) for each in upwards(path) if each.lower() in self._known]
        # A file or a link could stand in for a folder that has protected files in it.
        may_hold = self._holds(path) or (is_link and _IN_MODULES.search(path))
        if may_hold and not is_folder and not _is_folder(path):
            ends.append(len(path))
        # Git takes a folder with a HEAD for a repository, and obeys the `config` beside it.
        is_head = grant == self._workspace and path.endswith(b"/HEAD") and not is_folder
        if is_head and not _in_git(path[len(grant) :]) and not os.path.isfile(path):
            ends.append(len(path))
        end = min((end for end in ends if end > len(grant)), default=0)
        return path[:end] or None

    def _holds(self, path: bytes) -> bool:
        """Whether a folder at `path` would have a protected file in it."""
        return path.lower() in self._above_known or bool(self._holder.search(path))

    def allows(self, real: bytes, is_folder: bool) -> bool:
        """Whether a program may change `real` itself."""
        if below(real, self._folder):
            return self.locate(self.original(real)) == real
        return not self.root_of(real.removesuffix(b" (deleted)"), is_folder)

    def take(self, call: Call, shown: bytes, is_folder: bool, is_link: bool) -> bytes | None:
        """Copy up the root of `shown`, if it is protected, and return its path in the layer."""
        root, folds = self._wanted(call, shown, is_folder, is_link)
        if not root or not self._view.rights(shown) & READ:
            return None
        os.stat(os.path.dirname(root) + b"/.")
        try:
            if folds:
                self._fold(root)
            else:
                self.hold(root)
                self._taken.append(root)
        except OSError as error:
            call.note = b"p" + root
            raise failure(errno.ENOSPC if error.errno == errno.ENOSPC else errno.EACCES) from None
        return self._files + shown

    def _wanted(
        self, call: Call, shown: bytes, is_folder: bool, is_link: bool
    ) -> tuple[bytes | None, bool]:
        """The root that a change to `shown` adds, if any, and whether that is a folder to fold."""
        if self._is_in_rest(shown):
            return self._wanted_in_rest(call, shown, is_folder)
        is_removed = is_folder and call.number in self._removals
        if is_removed and shown in self._grants and self._checkout and not self._looks_empty(shown):
            raise _not_empty(call)
        if self.locate(shown):
            return None, False
        if root := self.root_of(shown, is_folder, is_link):
            return root, False
        is_fixed = is_removed and self._view.is_fixed(shown) and self.written_around(shown)
        folds = bool(is_fixed) and self._looks_empty(shown) and not self._has_grant(shown)
        return shown if folds else None, folds

    def _wanted_in_rest(
        self, call: Call, shown: bytes, is_folder: bool
    ) -> tuple[bytes | None, bool]:
        is_git, is_held = _is_gits(call, shown), self.locate(shown)
        if is_held and not is_git:
            call.note = b"w" + shown
            raise failure(errno.EACCES)
        if is_held or not is_git or b"/.git/" in shown[len(self._checkout) :].lower():
            return None, False
        if not _is_folder(shown):
            return shown, False
        if not is_folder or not self._view.rights(shown) & READ:
            return None, False
        if call.number in self._removals and not self._looks_empty(shown):
            raise _not_empty(call)
        goes = call.number in (*self._renames, *self._removals)
        return shown if goes and not self._has_grant(shown) else None, True

    def _is_in_rest(self, path: bytes) -> bool:
        if not (self._checkout and path.startswith(self._checkout + b"/")):
            return False
        return path not in self._grants and not any(map(self._grants.get, upwards(path)))

    def _has_grant(self, path: bytes) -> bool:
        return any(below(grant, path) for grant in self._grants)

    def _looks_empty(self, folder: bytes) -> bool:
        """Whether the host has `folder`, and programs see nothing in it."""
        if not _is_folder(folder) or any((own := self.entries(folder)).values()):
            return False
        with os.scandir(folder) as scan:
            return all(entry.name in own for entry in scan)

    def _fold(self, folder: bytes) -> None:
        """Make one root of one of the host's folders, keeping the changes within it."""
        inner = {root for root in self.roots if below(root, folder)}
        above = {each for root in inner for each in upwards(root) if below(each, folder)}
        above = above - inner | {folder}
        others = {each + b"/" + name for each in above for name in os.listdir(each)} - above - inner
        if len(others) >= MAX_ENTRIES or len(self.roots) >= MAX_ROOTS:
            raise failure(errno.EDQUOT)
        for each, top in itertools.product(above, (self._files, self.bases)):
            _make_folders(top + each)
            os.chmod(top + each, os.stat(each).st_mode & 0o777 | 0o700)
            for left in {each + b"/" + name for name in os.listdir(top + each)} - above - inner:
                _remove(top + left)  # by a root that has been released
        for path in others:
            self._duplicate(path, self._files + path)
            self._duplicate(self._files + path, self.bases + path)
        self._set_roots(self.roots - inner | {folder})
        self._folded.append(folder)

    def _unfold(self, folder: bytes) -> None:
        """If a folded folder is there after all, programs use the host's again."""
        if folder not in self.roots or self.root_of(folder, True):
            return
        copies = (self._files + folder, self.bases + folder)
        if all(map(_is_folder, (folder, *copies))):
            inner = {folder + b"/" + name for copy in copies for name in os.listdir(copy)}
            if len(self.roots) + len(inner) <= MAX_ROOTS:
                self._set_roots(self.roots - {folder} | inner)

    def hold(self, root: bytes) -> bytes:
        """Have programs see a copy of `root`, and return the copy's path."""
        if root not in self.roots:
            if len(self.roots) >= MAX_ROOTS:
                raise failure(errno.EDQUOT)
            self._duplicate(root, self._files + root)
            self._duplicate(self._files + root, self.bases + root)
            self._set_roots(self.roots | {root})
        return self._files + root

    def release(self, root: bytes) -> None:
        """Have programs see the host's `root` again."""
        if root in self.roots:
            self._set_roots(self.roots - {root})
            _remove(self._files + root)

    def conclude(self, succeeded: bool) -> None:
        """A call that failed has changed nothing, so what it copied up is dropped."""
        while self._taken:
            root = self._taken.pop()
            if not succeeded:
                self.release(root)
        while self._folded:
            self._unfold(self._folded.pop())

    def entries(self, folder: bytes) -> dict[bytes, os.stat_result | None]:
        """The roots directly in one of the host's folders, with None for a deleted one."""
        found: dict[bytes, os.stat_result | None] = {}
        for root in self.roots if os.path.isdir(self._files + folder) else ():
            above, _, name = root.rpartition(b"/")
            if above == folder:
                is_there = os.path.lexists(self._files + root)
                found[name] = os.lstat(self._files + root) if is_there else None
        return found

    def vacate(self, folder: bytes) -> None:
        """A folder of the host's is to go, and with it the roots that were deleted in it."""
        if not (own := self.entries(folder)):
            return
        if any(own.values()) or not own.keys() >= set(os.listdir(folder)):
            raise failure(errno.ENOTEMPTY)
        for root in (folder + b"/" + name for name in own):
            if os.path.lexists(root) and b"/.git/" not in root.lower() + b"/":
                self._duplicate(root, self._removed + root)
                self._restorable.setdefault(folder, set()).add(root)
            _remove(root)
            self.release(root)

    def refill(self, folder: bytes) -> None:
        """A folder that `vacate` emptied is back, so the host gets its own roots back.

        Programs see them as deleted. When git makes them again, as it does after a switch of
        branch, that is then no change.
        """
        self._unfold(self.original(folder))
        for root in self._restorable.pop(folder, ()):
            with contextlib.suppress(OSError):
                self._copy(self._removed + root, root)
                _remove(self.hold(root))

    def rename(self, old: bytes, new: bytes, move: Callable[[], None], flags: int) -> None:
        """Rename between two real paths, for which `move` asks the kernel."""
        self._note_move(old, new)
        self.git.follow(old, new)
        if flags & _EXCHANGE:
            self.git.follow(new, old)
            if os.path.islink(new) and self.root_of(old, False, True):
                raise failure(errno.EINVAL)
        if below(old, self._files) != below(new, self._files):
            return self._cross(old, new, flags)
        if below(old, self._files):
            return move()
        self._check_move(old, new)
        if flags & _EXCHANGE:
            self._check_move(new, old)
            if any(below(root, old) or below(root, new) for root in self.roots):
                raise failure(errno.EINVAL)
        elif not flags and old != new and _is_folder(old):
            self.vacate(new)
        move()
        if moved := {root for root in self.roots if below(root, old) and old != new}:
            for top in (self._files, self.bases):
                _make_folders(os.path.dirname(top + new))
                _remove(top + new)
                os.rename(top + old, top + new)
            self._set_roots(self.roots - moved | {new + root[len(old) :] for root in moved})

    def _note_move(self, old: bytes, new: bytes) -> None:
        """Even if the rename fails, since `mv` then copies. It tries a folder's own name first."""
        if self.written_around(new) or below(new, self._files) or len(self._moved) >= MAX_MOVES:
            return
        is_written = self.written_around(self.original(old))
        is_the_hosts = is_written or not self._moved.isdisjoint(upwards(old))
        places = [new] if is_the_hosts and not _is_folder(new) else []
        if self._moved and not is_the_hosts and _is_folder(old):
            places = [new + path[len(old) :] for path in self._moved if below(path, old)]
        for place in places[: MAX_MOVES - len(self._moved)]:
            if self._moved.isdisjoint(upwards(place)):
                self._add_move(place)

    def _add_move(self, path: bytes) -> None:
        self._moved.add(path)
        for expected, own in self._view.aliases.items():
            path = expected + path[len(own) :] if below(path, own) else path
        with contextlib.suppress(OSError), open(self._folder + b"/moved", "ab") as file:
            file.write(path + b"\0")

    def _cross(self, old: bytes, new: bytes, flags: int) -> None:
        """Move into or out of the layer, which may be on another file system."""
        if flags & _EXCHANGE:
            raise failure(errno.EINVAL)
        if flags & _NO_REPLACE and os.path.lexists(new):
            raise failure(errno.EEXIST)
        if any(below(root, old) for root in self.roots):
            raise failure(errno.EXDEV)
        self._check_move(old, new)
        spare = b"%s/.ringfence-%s" % (os.path.dirname(new), os.urandom(6).hex().encode())
        try:
            self._copy(old, spare)
            os.rename(spare, new)
        finally:
            _remove(spare)
        _remove(old)

    def _check_move(self, old: bytes, new: bytes) -> None:
        """Refuse to move a folder if that would plant a protected file or unmask a token.

        `mv` then copies it, and each file is judged by itself.
        """
        is_inside = self.written_around(old) and not below(old, self._files)
        matters = any(self._holds(path) or _in_git(path) for path in (old, new))
        matters = matters or self.written_around(old) != self.written_around(new)
        if not _is_folder(old) or (is_inside and not matters):
            return
        for count, (path, found) in enumerate(_tree(old)):
            target = new + path[len(old) :]
            kind = stat.S_ISDIR(found.st_mode), stat.S_ISLNK(found.st_mode)
            plants = self.root_of(target, *kind) and not self.root_of(path, *kind)
            unmasks = self.git.is_config(path) and not self.git.is_config(target)
            if plants or (unmasks and is_inside) or count > MAX_SEARCHED:
                raise failure(errno.EXDEV)

    def _duplicate(self, source: bytes, copy: bytes) -> None:
        """Make `copy`, in the layer, the same as `source`, which may be absent."""
        os.umask(0o022)
        _make_folders(os.path.dirname(copy))
        _remove(copy)
        if os.path.lexists(source):
            self._copy(source, copy)

    def _copy(self, source: bytes, target: bytes) -> None:
        size = 0
        for count, (path, found) in enumerate(_tree(source)):
            size, new = size + found.st_size, target + path[len(source) :]
            if count >= MAX_ENTRIES or size > MAX_BYTES:
                raise failure(errno.EXDEV)
            if not (below(path, self._folder) or self._view.rights(path) & READ):
                continue  # It is hidden.
            if stat.S_ISDIR(found.st_mode):
                os.mkdir(new)
                os.chmod(new, found.st_mode & 0o777 | 0o700)
            elif stat.S_ISLNK(found.st_mode):
                os.symlink(os.readlink(path), new)
            elif stat.S_ISREG(found.st_mode):
                save(new, self.git.read(path), found.st_mode)
                os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))

    def _set_roots(self, roots: set[bytes]) -> None:
        save(self._folder + b"/roots", b"\0".join(roots))
        self.roots = roots
        self.names = self.git.names | {root.rpartition(b"/")[2] for root in roots}


def _not_empty(call: Call) -> OSError:
    """Git tries to remove each folder above a file that it has removed, which is no denial."""
    call.note = b"p"  # With no path in it, this keeps `explain` from making a note of its own.
    return failure(errno.ENOTEMPTY)


def _is_gits(call: Call, path: bytes) -> bool:
    """Whether git makes the call, or a merge driver for it.

    Any program could pass for git. That gains it nothing, since the change is held back.
    """
    name = os.path.basename(os.readlink(b"/proc/%d/exe" % call.thread))
    return name.partition(b"-")[0] == b"git" or os.path.basename(path).startswith(b".merge_file_")


def _in_git(path: bytes) -> bool:
    return b".git/" in path.lower()


def _is_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _make_folders(path: bytes) -> None:
    """As `os.makedirs`, whose recursion a deep tree would overflow."""
    for folder in reversed(list(itertools.takewhile(_is_absent, upwards(path)))):
        os.mkdir(folder)


def _is_absent(path: bytes) -> bool:
    return not os.path.lexists(path)


def _tree(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """`top` and all beneath it, each folder before its content, following no link."""
    pending = [top]
    while pending:
        found = os.lstat(path := pending.pop())
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            pending += (path + b"/" + name for name in os.listdir(path))


def _remove(top: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path, found in reversed(list(_tree(top))):
            (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(path)
