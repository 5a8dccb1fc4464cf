"""What the `qemu` and `firecracker` back ends share. It is imported on every platform."""

from __future__ import annotations

from collections.abc import Callable

from ringfence.backends.blueprint import Finding
from ringfence.errors import RingfenceError, Unavailable
from ringfence.policy import Policy


def refuse_unsupported(backend: str, policy: Policy) -> None:
    if policy.host_network:
        raise Unavailable(f"host_network: {backend} has no network device; use `allow_hosts`")
    if policy.devices:
        raise Unavailable(f"devices: {backend} can't pass one on; use a container's back end")


def findings(checks: dict[str, Callable[[], str]]) -> list[Finding]:
    """Run each check for `ringfence doctor`. A check returns its detail, or raises.

    No machine is started for this: that would be slow, and would open /dev/kvm.
    """
    found = []
    for name, check in checks.items():
        try:
            found.append(Finding(name, True, check()))
        except RingfenceError as error:
            problem, _, fix = str(error).removeprefix("backend: ").rpartition("; ")
            found.append(Finding(name, False, problem, f"{fix[:1].upper()}{fix[1:]}."))
    return found
