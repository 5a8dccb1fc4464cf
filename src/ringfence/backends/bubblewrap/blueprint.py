"""What bubblewrap can do on this host, and what it is asked for."""

from __future__ import annotations

import functools
import os
import re
import stat
import subprocess

from ringfence.backends.bubblewrap import options
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE
from ringfence.backends.wrapped.blueprint import JobSpecs
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.backends.wrapped.mounted import MountedBlueprint
from ringfence.errors import Unavailable
from ringfence.plan.access import Access
from ringfence.policy import Policy

FOLLOWS_NO_LINKS = (0, 12)
"""Before this version, a link on the way to a mount point leads it to make files on the host."""


@functools.cache
def version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, env={}, timeout=30).stdout
    return tuple(map(int, re.findall(rb"\d+", said)[:3]))


def owns_namespaces(program: str) -> bool:
    return not os.stat(program).st_mode & stat.S_ISUID or not os.geteuid()


class BubblewrapBlueprint(MountedBlueprint):
    backend = "bubblewrap"
    can_supervise = True

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        self.reaches_in = owns_namespaces(program)
        super().__init__(program, policy, isolation, access)
        if policy.noexec and not self.reaches_in:
            raise Unavailable(
                "noexec: a setuid bubblewrap can't enforce it; use the native back end"
            )
        if not (policy.non_root or self.reaches_in):
            raise Unavailable("non_root: a setuid bubblewrap can't make a user root inside")

    def specs(self, directories: Directories, beside: WrappedBox | None) -> JobSpecs:
        first = self._of(beside).mounts if beside else None
        if first and version(self.program) < FOLLOWS_NO_LINKS:
            self._refuse_within_shared(first, "upgrade it to 0.12")
        command = self.guest_command(MOUNTED_PACKAGE, beside)
        return options.Words(self, directories, first).specs(command)

    def describe(self) -> dict[str, list[str]]:
        flags = " ".join(options.namespaces(self))
        return {
            "wrapper": [f"{self.program} {flags}"],
            "scratch space": [f"{self._disk}, with a copy for each overlay"],
            **self._description(),
        }
