"""Resolves a caller's path to a descriptor of the supervisor's, which no program can swap.

A file has two paths. Programs know it by its *shown* path, and the kernel by its *real* one.
They differ in a copy of the workspace, in the sandbox's own temp and home folders on `landlock`,
and in the private layer. Links and `..` are resolved here, among shown paths.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from ringfence.guest.supervisor import kernel_files
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.host_files import Ownership
from ringfence.guest.supervisor.paths import CWD, FolderEntry, FoundFile, ResolvedPath, upwards
from ringfence.guest.supervisor.view import READ, WRITE, View
from ringfence.linux import calls, proc

if TYPE_CHECKING:
    from ringfence.guest.supervisor.private import PrivateLayer

_MOST_LINKS = 40


class PathResolver:
    def __init__(
        self,
        view: View,
        texts: dict[bytes, bytes],
        listings: bytes,
        hidden: Collection[bytes] = (),
        private: PrivateLayer | None = None,
    ) -> None:
        """`texts` replace files of the host's. Only the supervisor writes to `listings`."""
        self.view, self.private, self._hidden = view, private, hidden
        self.may_start_outside = False
        """Whether a relative path may start in a folder that no path rule allows."""
        self.has_far_links = False
        """Whether the sandbox's folders have a link that the kernel would follow wrongly."""
        self.ownership = Ownership({}, {})
        self._texts, self._listings = texts, listings
        self._listed: dict[bytes, bytes] = {}  # from a made-up folder to the folder that it lists
        self._has_own_proc = view.has_mounts

    @property
    def is_moving(self) -> bool:
        """Whether any file has a shown path that the kernel wouldn't give for it."""
        return bool(self.view.copy or self._listed or (self.private and self.private.store.roots))

    def is_hidden(self, shown: bytes) -> bool:
        """Whether the host has `shown`, or could have it, and the policy hides it."""
        for path in upwards(shown):
            if self.view.path_rules.get(path):
                break
            if path in self._hidden or self.view.is_dot_entry(path):
                return True
        later = None if shown in self.view.path_rules else self.view.credentials
        return bool(later and later.hides(shown))

    def shown(self, real: bytes) -> bytes:
        real = self._listed.get(real, real)
        return self.view.original(self.private.store.original(real) if self.private else real)

    def real(self, shown: bytes) -> bytes:
        return (
            self.view.alias(shown) or (self.private and self.private.store.locate(shown)) or shown
        )

    def resolve(self, call: Call, folder: int, path: bytes, follow: bool = True) -> ResolvedPath:
        start = None if path.startswith(b"/") else self.descriptor(call, folder)
        if not path:
            raise failure(errno.ENOENT)
        if start and not start.real.startswith(b"/"):
            raise failure(errno.ENOTDIR)
        base = start.real.rstrip(b"/") if start else b""
        names = [name for name in path.split(b"/") if name and name != b"."]
        is_dot = path.rstrip(b"/").rpartition(b"/")[2] in (b".", b"..")
        ending = b"/." if is_dot else b"/" * path.endswith(b"/")
        follow = follow or bool(ending)
        if b".." not in names:  # With no link in it either, one call resolves it.
            shown = b"/".join([self.shown(base).rstrip(b"/"), *names])
            if text := self._text(call, shown):
                return text
            moved = (real := self.real(shown)) != b"/".join([base, *names])
            at = (start.fd, path) if start and not moved else (CWD, real + ending)
            try:
                fd = call.hold(calls.locate(*at, may_be_link=not follow))
                return ResolvedPath(*at, moved, shown, fd)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    return ResolvedPath(*at, moved, shown)
        return self._walk(call, base, names[::-1], follow, ending)

    def _walk(
        self, call: Call, real: bytes, rest: list[bytes], follow: bool, end: bytes
    ) -> ResolvedPath:
        """Resolve the names in `rest`, last first, from the folder `real`. The root is b""."""
        shown, moved, links = self.shown(real).rstrip(b"/"), False, 0
        while rest:
            if (name := rest.pop()) == b"..":
                os.stat(real + b"/.")  # Only a folder has a parent.
                shown, expected = shown.rpartition(b"/")[0], real.rpartition(b"/")[0]
                real = self.real(shown)
                moved |= real != expected
                continue
            step, expected = shown + b"/" + name, real + b"/" + name
            if not rest and (text := self._text(call, step)):
                return text
            there = self.real(step)
            moved |= there != expected
            target = self._target(call, there) if rest or follow else None
            if target is None:
                shown, real = step, there
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise failure(errno.ELOOP)
            if kernel_files.is_magic_link(there):  # Its text may not be a path at all.
                if not self.rights(there):
                    raise failure(errno.ENOENT)
                found = self._found(call, os.open(there, os.O_PATH))
                call.confirm()
                shown, real = self.shown(found.real).rstrip(b"/"), found.real.rstrip(b"/")
                if not rest:
                    return ResolvedPath(found.fd, end.lstrip(b"/"), moved, shown)
                if not found.real.startswith(b"/"):
                    raise failure(errno.ENOTDIR)
                continue
            if target.startswith(b"/"):
                shown = real = b""
            rest += [name for name in target.split(b"/")[::-1] if name and name != b"."]
        return ResolvedPath(CWD, real + end or b"/", moved, shown)

    def note_link(self, call: Call, link: FolderEntry) -> None:
        with contextlib.suppress(OSError):
            self.has_far_links |= self._walk(call, link.folder.real, [link.name], True, b"").moved

    def _target(self, call: Call, real: bytes) -> bytes | None:
        """The text of the link at `real`, as the caller would read it; None if there is none."""
        try:
            return kernel_files.proc_self_target(call, real) or os.readlink(real)
        except OSError:
            return None

    def _text(self, call: Call, shown: bytes) -> ResolvedPath | None:
        if (
            self._has_own_proc
            or (text := self._texts.get(shown) or kernel_files.fake_mount_table(shown)) is None
        ):
            return None
        fd = call.hold(calls.memfd_create(os.fsdecode(os.path.basename(shown))))
        os.write(fd, text)
        os.fchmod(fd, 0o444)
        return ResolvedPath(fd, b"", True, shown)

    def stand_in(self, found: FoundFile) -> FoundFile:
        """What programs read for `found`: the file itself, or a filtered copy of a git file."""
        return self.private.git.stand_in(found) if self.private else found

    def is_masked_log(self, found: FoundFile) -> bool:
        return bool(self.private and self.private.git.is_masked_log(found.real))

    def for_writing(
        self, call: Call, resolved: ResolvedPath, *, is_folder: bool = False, is_link: bool = False
    ) -> ResolvedPath:
        """Where a change to `resolved` goes, which for a protected file is the private layer."""
        private = self.private
        if (
            resolved.path
            and private
            and (real := private.take(call, resolved.shown, is_folder, is_link))
        ):
            return ResolvedPath(CWD, real, True, resolved.shown)
        is_ancestor = (is_folder or is_link) and resolved.shown in self.view.ancestors
        if is_ancestor and private and private.store.locate(resolved.shown):
            return resolved._replace(moved=False)  # Unlike other ancestors, this one may be absent.
        return resolved

    def may_write(self, real: bytes, *, is_folder: bool = False) -> bool:
        if not self.rights(real) & WRITE:
            return False
        return not self.private or self.private.allows(real, is_folder)

    def note_made(self, entry: FolderEntry) -> None:
        """A program is about to make `entry`, which it may then use whatever its name."""
        if self.view.credentials:
            self.view.credentials.add(entry.real)

    def descriptor(self, call: Call, fd: int) -> FoundFile:
        try:
            found = self._found(call, os.open(call.link(fd), os.O_PATH))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        call.confirm()
        return found

    def find(self, call: Call, resolved: ResolvedPath, follow: bool) -> FoundFile:
        if resolved.fd >= 0 or not resolved.path:
            return self._found(call, os.dup(resolved.fd if resolved.path else resolved.folder))
        try:
            # A link that has appeared since might lead to the supervisor's own descriptors.
            return self._found(
                call, calls.locate(resolved.folder, resolved.path, may_be_link=not follow)
            )
        except FileNotFoundError:
            call.missed = self._missed(b"r", resolved, READ)
            raise

    def entry(self, call: Call, resolved: ResolvedPath) -> FolderEntry:
        bare = resolved.path.rstrip(b"/")
        if not bare:
            raise failure(errno.EEXIST if resolved.path else errno.EACCES)
        above, slash, name = bare.rpartition(b"/")
        try:
            folder = self.find(
                call, ResolvedPath(resolved.folder, above + slash, resolved.moved), True
            )
        except FileNotFoundError:
            call.missed = self._missed(b"w", resolved, WRITE)
            raise
        call.missed = None
        real = os.path.normpath(os.path.join(folder.real, name))
        return FolderEntry(folder, name + b"/" * (bare != resolved.path), real)

    def _missed(
        self, kind: bytes, resolved: ResolvedPath, right: int
    ) -> tuple[bytes, int, bytes] | None:
        """Nothing was refused if the host's own folder is open there, and merely lacks the path."""
        if resolved.shown and not self._has_own_proc:
            real = self.real(resolved.shown)
            if self.shown(real) == resolved.shown and self.view.rights(real) & right:
                return None
        return kind, resolved.folder, resolved.path

    def as_on_host(self, folder: int, path: bytes) -> bytes:
        """The path that a user would have to allow, for one in the sandbox's own folders."""
        if not path.startswith(b"/"):
            path = os.path.join(os.readlink(proc.fd_path(folder).encode()), path)
        for expected, own in self.view.aliases.items():
            if path.startswith(own + b"/"):
                return expected + path[len(own) :]
        return path

    def _found(self, call: Call, fd: int) -> FoundFile:
        return FoundFile(call.hold(fd), os.readlink(proc.fd_path(fd).encode()))

    def rights(self, real: bytes) -> int:
        if real.startswith(b"/proc/") and self._has_own_proc:
            return 0 if kernel_files.is_guest_only(real) else READ | WRITE
        if real.startswith(b"/proc/"):
            return READ if kernel_files.proc_shows(real) else 0
        return self.view.rights(real)

    def shows(self, found: FoundFile) -> bool:
        if found.real.startswith(b"/proc/"):
            return self._has_own_proc or kernel_files.proc_shows(found.real)
        return self.view.shows(found.real) or found.is_nameless

    def listing(self, real: bytes) -> bytes:
        """Build a folder with just the names that are shown in an ancestor, or in /proc."""
        if real == b"/proc":
            names = kernel_files.proc_entries()
        else:
            paths = self.view.entries(real)
            paths.update(path for path in self._texts if os.path.dirname(path) == real)
            names = {os.path.basename(path): os.path.isdir(path) for path in paths}
        known = (folder for folder, listed in self._listed.items() if listed == real)
        folder = next(known, b"%s/%d" % (self._listings, len(self._listed)))
        self._listed[folder], self.may_start_outside = real, True
        os.makedirs(folder, exist_ok=True)
        present = set(os.listdir(folder))
        for name in present - names.keys():
            with contextlib.suppress(OSError):
                os.rmdir(folder + b"/" + name)
        for name in names.keys() - present:
            (os.mkdir if names[name] else os.mknod)(folder + b"/" + name)
        return folder
