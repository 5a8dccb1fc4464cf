"""A whole back end in one file: each sandbox runs under bubblewrap, for an ordinary user.

Register it in your distribution's pyproject.toml:

    [project.entry-points."ringfence.backends"]
    minibwrap = "bwrap_backend:MiniBwrap"

Then attack it with `ringfence verify --backend minibwrap`. It shows the interface; for real work,
the built-in `bubblewrap` back end does more.
"""

import os
import shutil

from ringfence import Policy, Unavailable
from ringfence.backends.base import Backend, Finding, Guest, Launcher

_INSTALL = "Install bubblewrap 0.8 or later."


class MiniBwrap(Backend):
    name = "minibwrap"
    level = "container"

    def launcher(self, policy: Policy) -> Launcher:
        if not (program := _find_bwrap()):
            raise Unavailable(f"bwrap is missing. {_INSTALL}")
        return BwrapLauncher(program, policy)

    def diagnose(self) -> list[Finding]:
        program = _find_bwrap()
        return [Finding("bwrap", bool(program), program or "missing", _INSTALL)]


class BwrapLauncher(Launcher):
    def __init__(self, program: str, policy: Policy) -> None:
        self._program, self._host_network = program, policy.host_network
        # ringfence refuses a policy that needs more than this, such as one with `noexec`.
        self.enforced = {
            "files": "namespace",
            "network": "namespace",
            "drop_capabilities": "bwrap",
            "seccomp": "seccomp",
        }
        if os.geteuid() != 0:  # Programs keep the caller's user.
            self.enforced["non_root"] = "namespace"

    def command(self, guest: Guest) -> list[str]:
        # As pid 1, the guest takes every other process with it when it ends.
        options = ["--unshare-all", "--as-pid-1", "--cap-drop", "ALL"]
        options += ["--share-net"] if self._host_network else []
        # Each tmpfs is made read-only last: nothing would count what programs wrote there.
        tmpfs = [] if any(path == "/" for path, _ in guest.paths) else ["/"]
        for path, access in guest.paths:  # Each gets a mount, so it can't be renamed.
            if access != "none":
                options += ["--bind" if access == "write" else "--ro-bind", path, path]
            elif os.path.isdir(path):
                options += ["--tmpfs", path]
                tmpfs.append(path)
            else:
                options += ["--ro-bind", os.devnull, path]  # It is nodev, so it can't be opened.
        for path, text in guest.links.items():
            options += ["--symlink", text, path]
        options += ["--proc", "/proc", "--dev", "/dev"]
        for path in (*tmpfs, "/dev"):
            options += ["--remount-ro", path]
        for fd in guest.seccomp:
            options += ["--add-seccomp-fd", str(fd)]
        return [self._program, *options, "--", *guest.argv]


def _find_bwrap() -> str | None:
    # Not on the caller's PATH, which may name a folder that a sandbox writes.
    return shutil.which("bwrap", path="/usr/local/bin:/usr/bin:/bin")
