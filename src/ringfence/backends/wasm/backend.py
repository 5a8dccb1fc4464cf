"""The `wasm` back end: Python and WASI commands in wasmtime, with no help from the kernel."""

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class Wasm(Driver):
    name = "wasm"
    level = "wasm"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        from ringfence.backends.wasm import blueprint

        return blueprint.prepare(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        has_paths = policy.workspace or policy.read or policy.write or policy.hide
        return None if has_paths else self.prepare(policy, needs)

    def diagnose(self) -> list[Finding]:
        from ringfence.backends.wasm import installation

        return installation.findings()
