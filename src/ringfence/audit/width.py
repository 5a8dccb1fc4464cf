"""Which fields of a policy allow more than the default does."""

from typing import Any

from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS

_LIMITS = (
    "timeout cpu_time output memory disk processes open_files stack cpus disk_rate lifetime "
    "bandwidth"
).split()
_RESTRICTIONS = (
    "hide deny_hosts deny_patterns allow_commands allow_imports read_only noexec redact overflow "
    "explain restricted"
).split()
_NARROWER = {
    "isolation": ("container", "vm", "wasm"),
    "backend": ("native",),
    "workspace_mode": ("read",),
    "tools": ("read_only",),
}


def wider_fields(policy: Policy) -> list[str]:
    """A change counts as wider unless it is known not to be, so a new field is safe."""
    return [
        name
        for name, row in FIELDS.items()
        if (value := getattr(policy, name)) != row.default and not _narrower(name, value)
    ]


def _narrower(name: str, value: Any) -> bool:
    if name in _LIMITS:
        default = FIELDS[name].default
        return value is not None and (default is None or value < default)
    return name in _RESTRICTIONS or value in _NARROWER.get(name, ())
