"""Holds a framework to `hide` when it opens files on the host, to copy them in."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from ringfence.paths import within
from ringfence.plan.access import match_hidden
from ringfence.policy import Policy

Files = dict[tuple[int, int], str]  # paths, by device and inode


def files(policy: Policy, sources: Iterable[str]) -> Files:
    """The hidden files in these folders, where relative entries hold as in a workspace."""
    roots = set(map(os.path.realpath, sources))
    workspace = policy.workspace and os.path.realpath(policy.workspace)
    hidden = {path for top in {workspace, *roots} for path in match_hidden(policy, top)}
    tops = {path for path in hidden if any(within(path, root) for root in roots)}
    tops |= {root for root in roots if any(within(root, path) for path in hidden)}
    found: Files = {}
    for path in (path for top in tops for path in _tree(top)):
        with contextlib.suppress(OSError):  # It went meanwhile.
            info = os.lstat(path)
            found[info.st_dev, info.st_ino] = path
    return found


def _tree(top: str) -> Iterator[str]:
    yield top
    for folder, _, names in os.walk(top):
        yield from (os.path.join(folder, name) for name in names)
