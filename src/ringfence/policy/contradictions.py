"""Fields that are each fine, and can't hold together."""

from __future__ import annotations

import os

from ringfence.errors import PolicyError
from ringfence.policy.fields import Fields
from ringfence.policy.wording import quote

# A change that touches none of these needs no second look.
_PROXIED = ("allow_hosts", "deny_hosts", "pin_hosts", "secrets", "bandwidth")
ENTANGLED = frozenset(
    {"workspace", "workspace_mode", "read", "write", "hide", "read_only", "host_network", *_PROXIED}
)


def refuse_contradictions(policy: Fields) -> None:
    """Raise `PolicyError` for the first pair of fields that disagree."""
    for name in _PROXIED if policy.host_network else ():
        if getattr(policy, name):
            raise PolicyError(
                f"host_network contradicts {name}, since the host's network isn't filtered; "
                'use allow_hosts=["*"] in its place'
            )
    if policy.read_only and policy.write:
        raise PolicyError(
            f"read_only contradicts write, which names {quote(policy.write[0])}; "
            "move the path to read, or turn read_only off"
        )
    if policy.read_only and policy.workspace_mode == "write":
        raise PolicyError(
            'read_only contradicts workspace_mode="write"; '
            'use workspace_mode="read", or turn read_only off'
        )
    if both := set(policy.read).intersection(policy.write):
        raise PolicyError(
            f"{quote(min(both))} is in both read and write; keep it in one (write allows reading)"
        )
    if policy.workspace is None:
        return
    if policy.workspace_mode == "read" and policy.workspace in policy.write:
        raise PolicyError(
            f'write names the workspace {quote(policy.workspace)}, yet workspace_mode is "read"; '
            "take it out of write, or change workspace_mode"
        )
    for entry in policy.hide:
        if _covers(entry, policy.workspace):
            raise PolicyError(
                f"hide: {quote(entry)} would hide the workspace {quote(policy.workspace)}; "
                "hide something narrower, or choose another workspace"
            )


def _covers(entry: str, workspace: str) -> bool:
    """Whether an entry of `hide` matches the workspace or a folder above it."""
    from fnmatch import fnmatchcase

    pattern = os.path.normpath(os.path.join(workspace, entry)).rstrip("/").split("/")
    parts = workspace.rstrip("/").split("/")
    return len(pattern) <= len(parts) and all(
        part == glob or fnmatchcase(part, glob) for part, glob in zip(parts, pattern, strict=False)
    )
