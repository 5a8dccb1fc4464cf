"""Turns a policy's paths into the folders that WASI opens for a program.

A preopened folder gives all that is beneath it, with one permission. So a policy that makes an
exception beneath a folder of the host's is refused. An overlay is a copy, and can have them.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from ringfence import state
from ringfence.errors import Unavailable
from ringfence.paths import within
from ringfence.plan.access import Access, Grant
from ringfence.platform.portable import inner_path, slashed
from ringfence.policy import Policy

_OVERLAY = 'make it the workspace with workspace_mode="overlay"'


class GrantedPath(NamedTuple):
    host: str
    inside: str
    mode: str  # as in a Grant
    identity: tuple[int, int]  # its device and inode


class GrantedPaths(NamedTuple):
    folders: tuple[GrantedPath, ...]
    files: tuple[GrantedPath, ...]  # WASI opens only folders, so each of these is copied into one


def plan(policy: Policy, access: Access) -> GrantedPaths:
    grants = [
        Grant(path, "read" if policy.read_only and mode == "write" else mode)
        for path, mode in access.grants
    ]
    folders: list[GrantedPath] = []
    files: list[GrantedPath] = []
    for grant in grants:
        field = "workspace" if grant.path == access.workspace else grant.mode
        field = "workspace" if field == "overlay" else field
        around = [other for other in grants if other != grant and within(grant.path, other.path)]
        outer = max(around, key=lambda other: len(other.path), default=None)
        _check_state(field, grant)
        if outer and outer.mode == "write" and grant.mode != "write":
            raise Unavailable(
                f"{field}: wasm can't keep {grant.path!r} unchanged inside the writable "
                f"{outer.path!r}; name narrower folders in `write`"
            )
        if outer and outer.mode == grant.mode != "overlay":
            continue  # It is open already, and a program could put a link in its place.
        found = os.stat(grant.path)
        identity = found.st_dev, found.st_ino
        if os.path.isdir(grant.path):
            if grant.mode != "overlay":
                _check_beneath(field, grant, access)
            folders += [
                GrantedPath(grant.path, n, grant.mode, identity) for n in _names(grant, access)
            ]
        elif grant.mode == "read" and not outer and os.path.isfile(grant.path):
            files += [
                GrantedPath(grant.path, name, "read", identity) for name in _names(grant, access)
            ]
        else:
            raise Unavailable(
                f"{field}: wasm opens whole folders, and {grant.path!r} is not one; name its "
                "folder, or use `files` and `collect`"
            )
    # A name inside a granted folder is a link of the host's, and the copy must not replace it.
    files = [file for file in files if not any(within(file.inside, f.inside) for f in folders)]
    return GrantedPaths(tuple(folders), tuple(files))


def _names(grant: Grant, access: Access) -> list[str]:
    """Its real path, and those that lead to it through the links which the policy went by."""
    names = [grant.path]
    for link in access.links:
        if within(grant.path, target := os.path.realpath(link)):
            names.append(link + grant.path.removeprefix(target))
    return [inner_path(name) for name in dict.fromkeys(names)]


def _check_state(field: str, grant: Grant) -> None:
    for root in (slashed(os.path.realpath(r)) for r in (state.state_root(), state.fallback_root())):
        if grant.mode == "write" and within(grant.path, root):
            raise Unavailable(
                f"{field}: {grant.path!r} is in ringfence's state folder, whose compiled code "
                f"runs outside the sandbox; remove it from {field}"
            )


def _check_beneath(field: str, grant: Grant, access: Access) -> None:
    for path in access.hidden:
        if within(path, grant.path):
            raise Unavailable(
                f"hide: wasm can't hide {path!r} inside {grant.path!r}, which it opens whole; "
                f"{_OVERLAY}, or name narrower folders"
            )
    for path in (*access.withheld, *access.with_tokens()):
        if within(path, grant.path):
            raise Unavailable(
                f"{field}: {grant.path!r} holds {path!r}, which stays hidden, and wasm opens a "
                f"folder whole; {_OVERLAY}, or name narrower folders"
            )
    for path in access.protected if grant.mode == "write" else ():
        if within(path, grant.path):
            raise Unavailable(
                f"{field}: the host may execute {path!r}, and wasm can't keep it read-only inside "
                f"{grant.path!r}; {_OVERLAY}, or name it in `write` too"
            )
