"""The `bubblewrap` back end: the same isolation as `native`, built by `bwrap`."""

from __future__ import annotations

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.backends.programs import Program
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_BWRAP = Program.from_package("bwrap", "bubblewrap")


class Bubblewrap(LinuxBackend):
    name = "bubblewrap"
    level = "container"

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        path = _BWRAP.require()
        from ringfence.backends.bubblewrap import blueprint

        known = self.prepared(policy, needs)
        return known or blueprint.prepare(path, policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        found = _BWRAP.finding()
        if not (path := _BWRAP.find()):
            return [found]
        from ringfence.backends import trial

        if problem := trial.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, _fix(path, problem))]
        return [found, Finding("sandbox", True, "it built an empty one"), *_limitations(path)]


def _fix(path: str, problem: str) -> str:
    """What to do when bwrap can't build an empty sandbox."""
    from ringfence.backends import host

    if "Unknown option" in problem:
        return "Upgrade bubblewrap to 0.5 or later."
    if not (fix := host.namespace_fix()).startswith("AppArmor"):
        return fix
    intro = "AppArmor restricts user namespaces. This profile allows them to bwrap:"
    return f"{intro}\n{host.apparmor_commands(path)}"


def _limitations(path: str) -> list[Finding]:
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
