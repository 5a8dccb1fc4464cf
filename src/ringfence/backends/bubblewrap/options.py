"""Translates a layout into bwrap's options. They are passed in a file, with a NUL after each."""

from __future__ import annotations

import os

from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.wrapped.mounted import own_folder
from ringfence.backends.wrapped.planning import FirstBox, Wrapper, WrapperRequest
from ringfence.backends.wrapped.shim import FIRST_FILE, STAGED
from ringfence.backends.wrapped.translation import Translation
from ringfence.errors import PolicyError
from ringfence.guest import HOSTNAME
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest, within
from ringfence.plan import system

MAX_WORDS = 8900  # bubblewrap takes 9000, with those of the command


def namespaces(isolation: Isolation, wrapper: Wrapper) -> list[str]:
    kinds = ["user"] * wrapper.reaches_in + ["pid", "ipc", "uts", "cgroup-try"]
    kinds += ["net"] * (isolation.network.mode != "host")
    uid, gid = isolation.user.inside
    return [
        *(f"--unshare-{kind}" for kind in kinds),
        *f"--uid {uid} --gid {gid} --hostname {HOSTNAME} --cap-drop ALL".split(),
        *"--as-pid-1 --new-session --die-with-parent".split(),
    ]


class Options(Translation):
    def __init__(
        self,
        isolation: Isolation,
        wrapper: Wrapper,
        directories: Directories,
        first: FirstBox | None,
    ) -> None:
        super().__init__(isolation, directories, first)
        self._wrapper = wrapper
        self._request.files.append(b"")  # for the options
        self._words = [*namespaces(isolation, wrapper), "--chdir", "/", "--dev", "/dev"]
        self._read_only_last = ["/dev", "/"]
        self._staged: dict[str, str] = {}

    def request(self, program: str, command: list[str]) -> WrapperRequest:
        request = self._request
        for root in self._directories.roots:
            self._stage(Mount("bind", "", root, writable=True))
        self._translate()
        for target in self._read_only_last:
            self._words += ["--remount-ro", target]
        if len(self._words) > MAX_WORDS:
            raise PolicyError("hide: too many paths match for bubblewrap; hide their folders")
        request.files[0] = b"".join(os.fsencode(word) + b"\0" for word in self._words)
        request.argv = [program, "--args", str(FIRST_FILE), "--", *command]
        return request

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
        if not self._made_by_first(step):
            mode = "0755" if step.source.startswith("#!") else "0644"
            self._words += ["--perms", mode, "--file", self._file(step.source), step.target]

    def _cover(self, step: Mount) -> None:
        self._words += ["--perms", "0644", "--ro-bind-data", self._file(step.source), step.target]

    def _link(self, step: Mount) -> None:
        if os.path.dirname(step.target) == "/dev":
            return
        if not self._made_by_first(step):
            self._words += ["--symlink", step.source, step.target]
        self._pin_link_to_python(step)

    def _scratch(self, step: Mount) -> None:
        folder = own_folder(step, self._directories)
        self._make_folder(folder)
        is_seeded = step.target == self._request.cwd and self._wrapper.reaches_in
        self._mount(step, folder, writable=True)
        # The shim makes a workspace read-only, after cloning a writable mount of it for `files`.
        if not step.writable and (self._first or not is_seeded):
            self._read_only_last.insert(0, step.target)

    _overlay = _scratch

    def _mask_folder(self, step: Mount) -> None:
        self._words += ["--tmpfs", step.target]
        self._read_only_last.insert(0, step.target)
        self._mounted[step.target] = step, ""
        self._request.terms[step.target] = False, False

    def _proc(self, step: Mount) -> None:
        self._words += ["--proc", step.target]
        self._read_only_last[:0] = [] if step.writable else [step.target]
        super()._proc(step)

    def _ask_for(self, step: Mount, source: str, writable: bool) -> None:
        option = "--bind" if writable else "--ro-bind"
        self._words += [option, self._reachable(source), step.target]

    def _file(self, text: str) -> str:
        self._request.files.append(os.fsencode(text))
        return str(FIRST_FILE + len(self._request.files) - 1)

    def _stage(self, step: Mount) -> None:
        """Have the shim mount the source where a root caller's unprivileged user can reach it."""
        is_open = step.kind == "bind" and not step.owner and system.is_system(step.source)
        if self._isolation.user.switch and not is_open:
            name = f"/{len(self._request.stage)}"
            self._request.stage.append(step._replace(target=name, ours=True, fresh=False))
            self._staged[step.source] = STAGED + name

    def _reachable(self, source: str) -> str:
        folder = nearest(source, self._staged)
        return self._staged[folder] + source[len(folder) :] if folder else source
