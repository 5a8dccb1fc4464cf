"""Applies a list of mounts, to build a sandbox's root. It runs in the sandbox's first process.

A root is made in two steps. The *template* is a mount namespace with all that sandboxes of one
plan have in common. It is read-only, and built once. Each sandbox copies it and adds the `fresh`
mounts, whose sources wait in the template's folder `STAGE`.

With an image, a sandbox's root is an overlay of the template on the image. The template's
folders come first, so no link of the image's is ever in the way of a mount.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Sequence

from ringfence.linux import calls, privilege
from ringfence.linux.calls import AT_FDCWD, ATTR_NODEV, ATTR_NOEXEC, ATTR_NOSUID, ATTR_RDONLY
from ringfence.linux.mounts import OWN, STAGE, TERMINALS, WHITEOUT, Mount

_SAFE = calls.MS_NOSUID | calls.MS_NODEV


class Builder:
    """Applies mounts beneath one root, on behalf of `user` (None: whoever we are)."""

    def __init__(self, user: tuple[int, int] | None) -> None:
        self._user = user
        self._root = self._stage = self._template = self.scratch = -1
        self._stage_path = STAGE
        self._gives_folders = False  # to the user, who may then write to them
        self._shared: dict[str, int] = {}
        self._to_restrict: list[int] = []
        self._covers: list[str] = []
        self._idmaps: dict[tuple[int, int], int] = {}

    def build_template(self, plan: Sequence[Mount]) -> None:
        """Leave the host's mounts for a new namespace that holds only the template."""
        self._begin_root(sum(map(_room_for, plan)))
        self._gives_folders = any(step.kind == "root" for step in plan)
        self._stage = self._point(Mount("scratch", STAGE))
        os.mkdir("scratch", dir_fd=self._stage)
        make_mask_file(self._stage)
        for step in plan:
            if not step.fresh:
                self._apply(step)
                continue
            if step.kind == "cover":
                self._write(f"{STAGE}/{step.name}", os.fsencode(step.source))
            elif step.name:
                staged = step._replace(target=f"{STAGE}/{step.name}", ours=True, fresh=False)
                self._apply(
                    staged._replace(kind="bind", writable=step.kind == "bind" and step.writable)
                )
            if step.kind == "overlay" and step.optional:
                self._add_whiteouts(step, plan)
            if step.stand_ins:
                self._add_stand_ins(step)
            if step.kind in OWN and step.ours:
                os.close(self._point(step))
        os.fchdir(self._root)
        # A user namespace may mount /proc only while another is in full view.
        calls.mount("proc", "proc", _SAFE | calls.MS_NOEXEC)
        if self._user and not self._gives_folders:
            # As for an ordinary caller. Root shows as `nobody` inside, which programs distrust.
            os.chown(".", *self._user)
        self._make_read_only()
        calls.restrict_tree(self._root, ATTR_RDONLY, deep=False)
        calls.pivot_here()

    def build_stage(self, plan: Sequence[Mount], place: str) -> None:
        """In a new namespace, gather host paths at `place`, for our user to mount from there."""
        self._begin_root()
        for step in plan:
            self._apply(step)
        calls.attach_tree(self._root, os.open(place, os.O_PATH))

    def amend(self, plan: Sequence[Mount]) -> None:
        """Add to a root that another program has built. Call it from within its namespace."""
        self._root = os.open("/", os.O_PATH)
        for step in plan:
            self._apply(step)

    def borrow(self, scratch: int, names: dict[str, str]) -> None:
        """Use these folders of another sandbox's scratch space, by target, in place of new ones.

        Call it from within that sandbox's mount namespace.
        """
        for target, name in names.items():
            is_mounted = os.stat(name, dir_fd=scratch).st_dev != os.fstat(scratch).st_dev
            if is_mounted or not name.endswith(".merged"):
                self._shared[target] = calls.clone_tree(scratch, name)

    def add_fresh(self, plan: Sequence[Mount], scratch: str, options: str) -> None:
        """Add a sandbox's own mounts to a copy of the template.

        Scratch space is the folder `scratch` in the stage, or a tmpfs if there are `options`.
        """
        self._root = os.open("/", os.O_PATH)
        self._stage = os.open(STAGE, os.O_PATH)
        if options:
            calls.mount("tmpfs", f"{STAGE}/{scratch}", _SAFE, options)
        self.scratch = os.open(scratch, os.O_RDONLY, dir_fd=self._stage)
        self._gives_folders = True
        for step in plan:
            self._apply(step)
        self._make_read_only()

    def open_scratch(self, name: str) -> int:
        """A writable view of a scratch folder, from which `..` leads nowhere."""
        return calls.clone_tree(self.scratch, name)

    def _begin_root(self, more_room: int = 0) -> None:
        calls.unshare(calls.CLONE_NEWNS)
        calls.mount(None, "/", calls.MS_REC | calls.MS_PRIVATE)
        # No source lies under /proc/sys, so the new root can be put together there.
        calls.mount(
            "tmpfs", "/proc/sys", calls.MS_NOSUID, f"mode=755,size={(16 << 20) + more_room}"
        )
        self._root = os.open("/proc/sys", os.O_PATH)

    def _apply(self, step: Mount) -> None:
        try:
            if step.kind == "root":
                self._enter_image(step)
            elif step.target in self._shared:
                self._attach_own(self._shared[step.target], step)
            else:
                getattr(self, f"_{step.kind}")(step)
        except OSError as error:
            raise OSError(error.errno, f"{step.kind} {step.target}: {error.strerror}") from None

    def _bind(self, step: Mount) -> None:
        if step.fresh:
            self._attach(calls.clone_tree(self._stage, step.name), step)
            return
        source = calls.locate(AT_FDCWD, step.source)
        found = os.fstat(source)
        if step.identity and step.identity != (found.st_dev, found.st_ino):
            raise OSError(0, "it was replaced while the sandbox started; try again")
        tree = calls.clone_tree(source)
        os.close(source)
        if step.owner and self._user:
            self._map_owner(tree, step, step.owner, self._user)
        calls.restrict_tree(tree, _attributes(step))
        self._attach(tree, step)

    def _map_owner(
        self, tree: int, step: Mount, owner: tuple[int, int], user: tuple[int, int]
    ) -> None:
        if owner not in self._idmaps:
            self._idmaps[owner] = privilege.id_mapping(owner, user)
        for deep in (True, False):
            try:
                return calls.restrict_tree(tree, 0, deep=deep, idmap=self._idmaps[owner])
            except OSError:
                continue
        # Without id-mapping, reading still works in part, but every write would fail.
        if step.writable and not step.optional:
            raise OSError(
                0,
                f"the file system of {step.source} has no id-mapped mounts, which a root caller "
                "needs; run as an ordinary user, or set non_root=False",
            )

    def _device(self, step: Mount) -> None:
        if self._user and not step.folder:
            # Root's own node would be closed to the sandbox's user, so make that user one.
            found, name = os.stat(step.source), step.target[1:]
            os.close(self._folders(os.path.dirname(name)))
            try:
                os.mknod(name, found.st_mode | 0o600, found.st_rdev, dir_fd=self._root)
                return os.chown(name, *self._user, dir_fd=self._root)
            except PermissionError:
                pass
        self._bind(step)

    def _copy(self, step: Mount) -> None:
        with open(step.source, "rb") as file:
            self._write(step.target, file.read())

    def _text(self, step: Mount) -> None:
        self._write(step.target, os.fsencode(step.source))

    def _cover(self, step: Mount) -> None:
        name = step.name or f"cover.{len(self._covers)}"
        if not step.name:
            self._covers.append(name)
            self._write(f"{STAGE}/{name}", os.fsencode(step.source))
        tree = calls.clone_tree(self._stage, name)
        calls.restrict_tree(tree, ATTR_RDONLY)
        self._attach(tree, step)

    def _link(self, step: Mount) -> None:
        parent, name = os.path.split(step.target[1:])
        folder = self._folders(parent)
        with contextlib.suppress(FileExistsError):  # In a borrowed folder, it is there already.
            os.symlink(step.source, name, dir_fd=folder)
        os.close(folder)

    def _scratch(self, step: Mount) -> None:
        self._make_folder(self.scratch, step.source)
        tree = calls.clone_tree(self.scratch, step.source)
        self._attach_own(tree, step)

    def _overlay(self, step: Mount) -> None:
        upper, lower = self._make_layers(step), f"{self._stage_path}/{step.name}"
        os.chmod(upper, stat.S_IMODE(os.stat(lower).st_mode), dir_fd=self.scratch)
        if step.optional and not self._user and os.stat(lower).st_uid != os.geteuid():
            # Another user's folders can't be copied up, so pip gets folders of ours in their place.
            version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
            for name in ("bin", "lib", f"lib/{version}", f"lib/{version}/site-packages"):
                self._make_folder(self.scratch, f"{upper}/{name}")
        above = [f"{lower}.whiteouts"] * step.optional + [f"{lower}.shown"] * bool(step.stand_ins)
        try:
            tree = self._merge(step, ":".join([*above, lower]))
        except OSError:
            if not step.optional:
                raise
            return self._bind(step)
        self._attach_own(tree, step)

    def _add_stand_ins(self, overlay: Mount) -> None:
        """Make an overlay layer of the stand-ins. Unlike a mount, it lets git rename over them."""
        top, owner = f"{STAGE[1:]}/{overlay.name}.shown", self._user or (-1, -1)
        for path, data, mode, mtime_ns in overlay.stand_ins:
            if mode == WHITEOUT:
                os.close(self._folders(os.path.dirname(f"{top}/{path}")))
                os.mknod(f"{top}/{path}", WHITEOUT, 0, dir_fd=self._root)
                continue
            self._write(f"/{top}/{path}", data)
            os.utime(f"{top}/{path}", ns=(mtime_ns, mtime_ns), dir_fd=self._root)
            os.chmod(f"{top}/{path}", mode, dir_fd=self._root)
            os.chown(f"{top}/{path}", *owner, dir_fd=self._root)
        folders = set()
        for path, *_ in overlay.stand_ins:
            while path := os.path.dirname(path):
                folders.add(path)
        for path in sorted(folders, reverse=True):  # The top layer gives a folder its attributes.
            like = os.lstat(f"{overlay.name}/{path}", dir_fd=self._stage)
            os.utime(f"{top}/{path}", ns=(like.st_atime_ns, like.st_mtime_ns), dir_fd=self._root)
            os.chown(f"{top}/{path}", *owner, dir_fd=self._root)
            os.chmod(f"{top}/{path}", stat.S_IMODE(like.st_mode), dir_fd=self._root)

    def _add_whiteouts(self, overlay: Mount, plan: Sequence[Mount]) -> None:
        """Make an overlay layer that hides files by name, and so costs each sandbox no mount."""
        top = f"{STAGE[1:]}/{overlay.name}.whiteouts"
        os.close(self._folders(top))
        for step in plan:
            if (
                step.kind == "mask"
                and step.optional
                and step.target.startswith(f"{overlay.target}/")
            ):
                above, name = os.path.split(step.target[len(overlay.target) :])
                folder = self._folders(top + above)
                with contextlib.suppress(PermissionError):  # The mask is then mounted.
                    os.mknod(name, WHITEOUT, 0, dir_fd=folder)
                os.close(folder)
                while self._user and above != "/":  # The top layer gives a folder its owner.
                    os.chown(top + above, *self._user, dir_fd=self._root)
                    above = os.path.dirname(above)

    def _make_layers(self, step: Mount) -> str:
        for part in ("upper", "work", "merged"):
            self._make_folder(self.scratch, f"{step.name}.{part}")
        return f"{step.name}.upper"

    def _merge(self, step: Mount, lower: str) -> int:
        # Relative names keep users' paths out of the options. Without `volatile`, unmounting
        # would flush the host's whole disk.
        os.fchdir(self.scratch)
        name = step.name
        options = f"lowerdir={lower},upperdir={name}.upper,workdir={name}.work,userxattr,volatile"
        calls.mount("overlay", f"{name}.merged", _SAFE, options)
        return calls.clone_tree(self.scratch, f"{name}.merged")

    def _enter_image(self, step: Mount) -> None:
        """Switch to an image's root. The template moves to `STAGE`, which is covered in the end."""
        if (tree := self._shared.get(step.target)) is None:
            self._make_layers(step)
            tree = self._merge(step, f"/:{STAGE}/{step.name}")
        place = f"{STAGE}/{step.name}"
        calls.attach_tree(tree, os.open(place, os.O_PATH))
        os.fchdir(calls.locate(tree, STAGE[1:]))
        calls.pivot_root(place)
        self._template, self._root, self._stage_path = self._root, tree, STAGE + STAGE
        if not step.writable:
            self._to_restrict.append(tree)

    def _workdir(self, step: Mount) -> None:
        folder = self._point(step)
        os.fchdir(folder)
        os.utime(".")  # This puts it in the upper layer, where the host looks for changes.
        self._attach_own(calls.clone_tree(folder), step)

    def _carry(self, step: Mount) -> None:
        self._attach(calls.clone_tree(self._template, step.target[1:]), step)

    def _mask(self, step: Mount) -> None:
        if step.optional or step.endpoint:
            try:
                os.lstat(step.target[1:], dir_fd=self._root)
            except FileNotFoundError:
                return None
            except PermissionError:
                if step.endpoint:
                    return None  # It is in another user's folder, which no program can enter.
                raise
        if not step.folder:
            tree = calls.clone_tree(self._stage, "unreadable")
            calls.restrict_tree(tree, ATTR_RDONLY)
            return self._attach(tree, step)
        point = self._point(step)
        os.fchdir(point)
        calls.mount("tmpfs", ".", _SAFE, "mode=755,size=64k")
        os.close(point)
        self._to_restrict.append(self._point(step))

    def _pin(self, step: Mount) -> None:
        point = self._point(step)
        tree = calls.clone_tree(point)
        os.close(point)
        if not step.writable:
            calls.restrict_tree(tree, ATTR_RDONLY)
        self._attach(tree, step)

    def _proc(self, step: Mount) -> None:
        calls.mount("proc", step.target, _SAFE | calls.MS_NOEXEC | (0 if step.writable else 1))

    def _devpts(self, step: Mount) -> None:
        calls.mount("devpts", step.target, calls.MS_NOSUID | calls.MS_NOEXEC, TERMINALS)

    def _attach_own(self, tree: int, step: Mount) -> None:
        if step.noexec:
            calls.restrict_tree(tree, ATTR_NOEXEC)
        if not step.writable:
            self._to_restrict.append(os.dup(tree))
        self._attach(tree, step)

    def _attach(self, tree: int, step: Mount) -> None:
        point = self._point(step)
        calls.attach_tree(tree, point)
        os.close(point)
        os.close(tree)

    def _make_read_only(self) -> None:
        """Some mounts become read-only last, since mount points are made in them."""
        while self._to_restrict:
            calls.restrict_tree(self._to_restrict.pop(), ATTR_RDONLY, deep=False)

    def _point(self, step: Mount) -> int:
        """Open the mount point of `step`, making it if that is allowed."""
        path = step.target[1:]
        try:
            return calls.locate(self._root, path, may_be_link=step.kind == "pin")
        except FileNotFoundError:
            if not step.ours:
                raise
        if step.folder:
            return self._folders(path)
        self._write(step.target, b"")
        return calls.locate(self._root, path)

    def _write(self, target: str, data: bytes) -> None:
        parent, name = os.path.split(target[1:])
        folder, mode = self._folders(parent), 0o755 if data.startswith(b"#!") else 0o644
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
        os.write(fd, data)
        os.close(fd)
        os.close(folder)

    def _folders(self, path: str) -> int:
        folder = os.dup(self._root)
        for name in filter(None, path.split("/")):
            try:
                inner = calls.locate(folder, name)
            except FileNotFoundError:
                self._make_folder(folder, name)
                inner = calls.locate(folder, name)
            os.close(folder)
            folder = inner
        return folder

    def _make_folder(self, parent: int, name: str) -> None:
        os.mkdir(name, 0o755, dir_fd=parent)
        if self._user and self._gives_folders:
            os.chown(name, *self._user, dir_fd=parent, follow_symlinks=False)


def _room_for(step: Mount) -> int:
    """The space that the step's own files take in the template, in whole pages of any size."""
    sizes = [len(os.fsencode(step.source))] * (step.kind == "cover")
    return sum(size + (64 << 10) for size in (*sizes, *(len(row[1]) for row in step.stand_ins)))


def _attributes(step: Mount) -> int:
    attributes = ATTR_NOSUID | (0 if step.kind == "device" else ATTR_NODEV)
    attributes |= 0 if step.writable and step.kind != "device" else ATTR_RDONLY
    return attributes | (ATTR_NOEXEC if step.noexec else 0)


def make_mask_file(stage: int) -> None:
    """Put in the stage the file that a mask mounts over another."""
    os.close(os.open("unreadable", os.O_CREAT, 0, dir_fd=stage))
