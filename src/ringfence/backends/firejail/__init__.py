"""The `firejail` back end. Firejail is setuid root, so it needs no user namespace."""

from __future__ import annotations

import os

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.backends.programs import Program
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_FIREJAIL = Program.from_package("firejail", "firejail")


class Firejail(LinuxBackend):
    name = "firejail"
    level = "container"

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        path = _FIREJAIL.require()
        from ringfence.backends.firejail import blueprint

        known = self.prepared(policy, needs)
        return known or blueprint.prepare(path, policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        found = _FIREJAIL.finding()
        if not (path := _FIREJAIL.find()):
            return [found]
        from ringfence.backends import trial

        if problem := trial.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, _fix(path, problem))]
        return [found, Finding("sandbox", True, "it built an empty one"), _limitation()]


def _fix(path: str, problem: str) -> str:
    """What to do when firejail can't build an empty sandbox."""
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


def _limitation() -> Finding:
    if os.geteuid() == 0:
        return Finding("user", False, "programs keep uid 0", "Run as an ordinary user.")
    detail = "only programs that honour the proxy variables get through"
    return Finding("allow_hosts", False, detail, "Use bubblewrap for the others.")
