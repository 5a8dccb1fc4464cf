"""The `firejail` back end. Firejail is setuid root, so it needs no user namespace."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ringfence.backends.base import Finding
from ringfence.backends.wrapped.backend import Wrapper

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class Firejail(Wrapper):
    name = "firejail"
    program = "firejail"

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.firejail.blueprint import FirejailBlueprint

        return FirejailBlueprint

    def advice(self, path: str, problem: str) -> str:
        if "made no" in problem:
            return "Firejail confines nothing inside a container or sandbox; use landlock."
        if "not allowed to use Firejail" in problem:
            return "Run `sudo firecfg --add-users $USER`."
        if "keep-fd" in problem or "deterministic-shutdown" in problem:
            return "Upgrade firejail to 0.9.68 or later."
        return (
            f"It must be setuid root (`sudo chmod u+s {path}`), started without no_new_privs, and "
            "have whitelist left on in /etc/firejail/firejail.config."
        )

    def findings(self, path: str) -> list[Finding]:
        if os.geteuid() == 0:
            return [Finding("user", False, "programs keep uid 0", "Run as an ordinary user.")]
        detail = "only programs that honour the proxy variables get through"
        return [Finding("allow_hosts", False, detail, "Use bubblewrap for the others.")]
