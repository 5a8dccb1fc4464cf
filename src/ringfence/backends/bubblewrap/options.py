"""Puts a layout in bubblewrap's words. They go on a descriptor, with a NUL after each."""

from __future__ import annotations

import contextlib
import os
import stat

from ringfence.backends import system
from ringfence.backends.access import within
from ringfence.backends.grounds import Grounds
from ringfence.backends.wrapped.blueprint import Orders, WrappedBlueprint
from ringfence.errors import PolicyError
from ringfence.launcher.confine import HOSTNAME
from ringfence.launcher.wrapped.porter import FIRST_FILE, STAGED
from ringfence.linux import calls
from ringfence.linux.mounts import STAGE, Mount

OWN = ("scratch", "overlay")
MAX_WORDS = 8900  # bubblewrap takes 9000, with those of the command


def namespaces(blueprint: WrappedBlueprint) -> list[str]:
    wall = blueprint.wall
    kinds = ["user"] * blueprint.reaches_in + ["pid", "ipc", "uts", "cgroup-try"]
    kinds += ["net"] * (wall.wiring.mode != "host")
    uid, gid = wall.user.inside
    return [
        *(f"--unshare-{kind}" for kind in kinds),
        *f"--uid {uid} --gid {gid} --hostname {HOSTNAME} --cap-drop ALL".split(),
        *"--as-pid-1 --new-session --die-with-parent".split(),
    ]


def own_folder(step: Mount, grounds: Grounds) -> str:
    """The host's folder behind a scratch folder or an overlay."""
    if step.kind == "overlay":
        return grounds.copies[step.source]
    # The grounds' own home has links where this one has mount points.
    name = "house" if step.source == "home" else step.source
    return f"{grounds.root if step.target == STAGE else grounds.roots[-1]}/{name}"


class Translation:
    """For one box. `first` are the mounts of the box whose files it shares, if it does."""

    def __init__(
        self, blueprint: WrappedBlueprint, grounds: Grounds, first: dict[str, Mount] | None
    ) -> None:
        self._blueprint, self._wall = blueprint, blueprint.wall
        self._grounds, self._first = grounds, first
        planned = self._wall.layout
        self._orders = Orders([], planned.cwd, dict(planned.env), files=[b""])
        self._words = [*namespaces(blueprint), "--chdir", "/", "--dev", "/dev"]
        self._sealed_last = ["/dev", "/"]
        self._mounted: dict[str, tuple[Mount, str]] = {}  # with its source on the host
        self._staged: dict[str, str] = {}

    def orders(self, command: list[str]) -> Orders:
        orders = self._orders
        for root in self._grounds.roots:
            self._stage(Mount("bind", "", root, writable=True))
        steps = [*self._wall.layout.mounts, *self._anchors()]
        for step in sorted(steps, key=lambda step: step.target.split("/")):
            getattr(self, f"_{step.kind}")(step)
        for target in self._sealed_last:
            self._words += ["--remount-ro", target]
        if len(self._words) > MAX_WORDS:
            raise PolicyError("hide: too many paths match for bubblewrap; hide their folders")
        orders.files[0] = b"".join(os.fsencode(word) + b"\0" for word in self._words)
        orders.argv = [self._blueprint.program, "--args", str(FIRST_FILE), "--", *command]
        return orders

    def _bind(self, step: Mount) -> None:
        self._stage(step)
        self._mount(step, step.source, step.identity)

    def _copy(self, step: Mount) -> None:
        if within(step.target, "/etc") and step.identity:
            return self._mount(step, step.source)
        with open(step.source, "rb") as file:
            self._text(step._replace(source=os.fsdecode(file.read())))

    def _device(self, step: Mount) -> None:
        if step.target not in system.DEVICES:
            self._stage(step)
            self._words += ["--dev-bind", self._reachable(step.source), step.target]

    def _text(self, step: Mount) -> None:
        if not self._is_there(step):
            mode = "0755" if step.source.startswith("#!") else "0644"
            self._words += ["--perms", mode, "--file", self._file(step.source), step.target]

    def _cover(self, step: Mount) -> None:
        self._words += ["--perms", "0644", "--ro-bind-data", self._file(step.source), step.target]

    def _link(self, step: Mount) -> None:
        if os.path.dirname(step.target) == "/dev":
            return
        if not self._is_there(step):
            self._words += ["--symlink", step.source, step.target]
        if (self._wall.lends or self._first) and step.target in self._python_links:
            self._hold_link(step)

    def _scratch(self, step: Mount) -> None:
        folder = own_folder(step, self._grounds)
        self._make_folder(folder)
        is_seeded = step.target == self._orders.cwd and self._blueprint.reaches_in
        self._mount(step, folder, writable=True)
        # The porter seals a workspace, once it has taken a way for `files` to get in.
        if not step.writable and (self._first or not is_seeded):
            self._sealed_last.insert(0, step.target)

    _overlay = _scratch

    def _mask(self, step: Mount) -> None:
        if step.identity:
            self._orders.covered[step.target] = step.identity
        if step.folder:
            self._words += ["--tmpfs", step.target]
            self._sealed_last.insert(0, step.target)
            self._mounted[step.target] = step, ""
            self._orders.terms[step.target] = False, False
            return
        unreadable = f"{self._grounds.root}/unreadable"
        with contextlib.suppress(FileExistsError):
            os.close(os.open(unreadable, os.O_CREAT | os.O_EXCL, 0))
        self._mount(step, unreadable)

    def _pin(self, step: Mount) -> None:
        around, source = self._around(step.target)
        step, identity = step._replace(noexec=around.noexec), step.identity
        if within(source, self._grounds.roots[-1]):
            # Where the first box has no mount point, it may have put a link to anywhere.
            if self._first is not None and step.target not in self._first:
                return
            try:
                fd = calls.locate(calls.AT_FDCWD, source, may_be_link=True)
            except OSError:
                return  # It was not copied.
            found = os.fstat(fd)
            os.close(fd)
            identity = found.st_dev, found.st_ino
        if stat.S_ISLNK(os.lstat(source).st_mode):
            return self._hold_link(step)
        self._mount(step, source, identity)

    def _proc(self, step: Mount) -> None:
        self._words += ["--proc", step.target]
        self._sealed_last[:0] = [] if step.writable else [step.target]
        self._orders.terms[step.target] = step.writable, False

    def _devpts(self, step: Mount) -> None:
        self._orders.terms[step.target] = True, False

    def _anchors(self) -> list[Mount]:
        """The folders on the way to each mount, if a second box is to find them unchanged.

        It reaches its Python by these paths, while the first is free to rename folders.
        """
        mounts = {step.target: step for step in self._wall.layout.mounts}
        held = self._first or (mounts if self._wall.lends else {})
        folders = set()
        for path, step in held.items():
            if step.kind in ("bind", "pin", "mask") or path in self._python_links:
                while path := path.rpartition("/")[0]:
                    folders.add(path)
        return [Mount("anchor", folder, writable=True) for folder in folders - mounts.keys()]

    def _anchor(self, step: Mount) -> None:
        around, source = self._around(step.target)
        if around.writable and within(source, self._grounds.roots[-1]):
            self._make_folder(source)
            self._mount(step._replace(noexec=around.noexec), source)

    @property
    def _python_links(self) -> dict[str, str]:
        return self._wall.runtime.python_links

    def _hold_link(self, step: Mount) -> None:
        """Bubblewrap can't mount on a link."""
        if self._around(step.target)[0].writable:
            self._orders.amendments.append(Mount("pin", step.target, folder=False, ours=False))

    def _mount(
        self,
        step: Mount,
        source: str,
        identity: tuple[int, int] | None = None,
        writable: bool = False,
    ) -> None:
        option = "--bind" if writable or step.writable else "--ro-bind"
        self._words += [option, self._reachable(source), step.target]
        self._mounted[step.target] = step, source
        self._orders.terms[step.target] = step.writable, step.noexec
        self._orders.points.append(step.target)
        if identity:
            self._orders.shown[step.target] = identity

    def _around(self, path: str) -> tuple[Mount, str]:
        """The mount that `path` is beneath, and where the host has `path`, if it does."""
        folder = path
        while folder := folder.rpartition("/")[0]:
            if folder in self._mounted:
                step, source = self._mounted[folder]
                return step, source and source + path[len(folder) :]
        return Mount("", "/"), ""

    def _is_there(self, step: Mount) -> bool:
        """Whether the first box has made it, in a folder that they share."""
        source = self._around(step.target)[1]
        is_shared = self._first and within(source, self._grounds.roots[-1])
        return bool(is_shared and step.target in (self._first or ()))

    def _make_folder(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            if owner := self._wall.user.switch:
                os.chown(path, *owner, follow_symlinks=False)

    def _file(self, text: str) -> str:
        self._orders.files.append(os.fsencode(text))
        return str(FIRST_FILE + len(self._orders.files) - 1)

    def _stage(self, step: Mount) -> None:
        """A root caller's user can't get to the host's paths, so root mounts them within reach."""
        is_open = step.kind == "bind" and not step.owner and system.is_system(step.source)
        if self._wall.user.switch and not is_open:
            name = f"/{len(self._orders.stage)}"
            self._orders.stage.append(step._replace(target=name, ours=True, fresh=False))
            self._staged[step.source] = STAGED + name

    def _reachable(self, source: str) -> str:
        folder = source
        while folder and folder not in self._staged:
            folder = folder.rpartition("/")[0]
        return self._staged[folder] + source[len(folder) :] if folder else source
