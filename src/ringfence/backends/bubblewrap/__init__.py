"""The `bubblewrap` back end: the wall of `native`, built by `bwrap`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringfence.backends.base import Finding
from ringfence.backends.wrapped.backend import Wrapper

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class Bubblewrap(Wrapper):
    name = "bubblewrap"
    program = "bwrap"

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.bubblewrap.blueprint import BubblewrapBlueprint

        return BubblewrapBlueprint

    def advice(self, path: str, problem: str) -> str:
        from ringfence.backends import host

        if "Unknown option" in problem:
            return "Upgrade bubblewrap to 0.5 or later."
        if not (fix := host.namespace_fix()).startswith("AppArmor"):
            return fix
        intro = "AppArmor restricts user namespaces. This profile allows them to bwrap:"
        return f"{intro}\n{host.apparmor_commands(path)}"

    def findings(self, path: str) -> list[Finding]:
        from ringfence.backends.bubblewrap import blueprint

        version = blueprint.version(path)
        is_new, owns = version >= blueprint.FOLLOWS_NO_LINKS, blueprint.owns_namespaces(path)
        older = "" if is_new else "; `elevate` can't add a path in the home folder or workspace"
        return [
            Finding("version", is_new, ".".join(map(str, version)) + older, "Upgrade to 0.12."),
            Finding(
                "namespaces",
                owns,
                "yours" if owns else "root's, so no noexec, and only proxy-aware programs connect",
                f"Allow user namespaces, and run `sudo chmod u-s {path}`.",
            ),
        ]
