"""Puts a layout in bubblewrap's words. They go on a descriptor, with a NUL after each."""

from __future__ import annotations

import os

from ringfence.backends.directories import Directories
from ringfence.backends.wrapped.blueprint import JobSpecs, WrappedBlueprint
from ringfence.backends.wrapped.shim import FIRST_FILE, STAGED
from ringfence.backends.wrapped.translation import Translation, own_folder
from ringfence.errors import PolicyError
from ringfence.guest import HOSTNAME
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest, within
from ringfence.plan import system

MAX_WORDS = 8900  # bubblewrap takes 9000, with those of the command


def namespaces(blueprint: WrappedBlueprint) -> list[str]:
    isolation = blueprint.isolation
    kinds = ["user"] * blueprint.reaches_in + ["pid", "ipc", "uts", "cgroup-try"]
    kinds += ["net"] * (isolation.network_config.mode != "host")
    uid, gid = isolation.user.inside
    return [
        *(f"--unshare-{kind}" for kind in kinds),
        *f"--uid {uid} --gid {gid} --hostname {HOSTNAME} --cap-drop ALL".split(),
        *"--as-pid-1 --new-session --die-with-parent".split(),
    ]


class Words(Translation):
    def __init__(
        self, blueprint: WrappedBlueprint, directories: Directories, first: dict[str, Mount] | None
    ) -> None:
        super().__init__(blueprint, directories, first)
        self._specs.files.append(b"")
        self._words = [*namespaces(blueprint), "--chdir", "/", "--dev", "/dev"]
        self._sealed_last = ["/dev", "/"]
        self._staged: dict[str, str] = {}

    def specs(self, command: list[str]) -> JobSpecs:
        specs = self._specs
        for root in self._directories.roots:
            self._stage(Mount("bind", "", root, writable=True))
        self._translate()
        for target in self._sealed_last:
            self._words += ["--remount-ro", target]
        if len(self._words) > MAX_WORDS:
            raise PolicyError("hide: too many paths match for bubblewrap; hide their folders")
        specs.files[0] = b"".join(os.fsencode(word) + b"\0" for word in self._words)
        specs.argv = [self._blueprint.program, "--args", str(FIRST_FILE), "--", *command]
        return specs

    def _bind(self, step: Mount) -> None:
        self._stage(step)
        super()._bind(step)

    def _copy(self, step: Mount) -> None:
        if within(step.target, "/etc") and step.identity:
            return self._mount(step, step.source)
        super()._copy(step)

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
        self._hold_if_pythons(step)

    def _scratch(self, step: Mount) -> None:
        folder = own_folder(step, self._directories)
        self._make_folder(folder)
        is_seeded = step.target == self._specs.cwd and self._blueprint.reaches_in
        self._mount(step, folder, writable=True)
        # The shim seals a workspace, once it has taken a way for `files` to get in.
        if not step.writable and (self._first or not is_seeded):
            self._sealed_last.insert(0, step.target)

    _overlay = _scratch

    def _mask_folder(self, step: Mount) -> None:
        self._words += ["--tmpfs", step.target]
        self._sealed_last.insert(0, step.target)
        self._mounted[step.target] = step, ""
        self._specs.terms[step.target] = False, False

    def _proc(self, step: Mount) -> None:
        self._words += ["--proc", step.target]
        self._sealed_last[:0] = [] if step.writable else [step.target]
        super()._proc(step)

    def _ask_for(self, step: Mount, source: str, writable: bool) -> None:
        option = "--bind" if writable else "--ro-bind"
        self._words += [option, self._reachable(source), step.target]

    def _file(self, text: str) -> str:
        self._specs.files.append(os.fsencode(text))
        return str(FIRST_FILE + len(self._specs.files) - 1)

    def _stage(self, step: Mount) -> None:
        """A root caller's user can't get to the host's paths, so root mounts them within reach."""
        is_open = step.kind == "bind" and not step.owner and system.is_system(step.source)
        if self._isolation.user.switch and not is_open:
            name = f"/{len(self._specs.stage)}"
            self._specs.stage.append(step._replace(target=name, ours=True, fresh=False))
            self._staged[step.source] = STAGED + name

    def _reachable(self, source: str) -> str:
        folder = nearest(source, self._staged)
        return self._staged[folder] + source[len(folder) :] if folder else source
