"""Tells the supervisor which paths are protected: those that the host may later execute or obey."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.paths import below, upwards
from ringfence.guest.supervisor.private.files import (
    is_real_folder,
)

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import PrivateLayerPlan

# A submodule's name may have slashes, so its git folder may be at any depth here.
_IN_MODULES = re.compile(rb"\.git/(?:worktrees/[^/]+/)?modules/", re.I)


class ProtectedPaths:
    def __init__(self, plan: PrivateLayerPlan) -> None:
        self.grants = plan["grants"]
        self.checkout = plan["checkout"]
        self._workspace = plan["workspace"]
        self._known = {path.lower() for path in plan["known"]}
        self._above_known = {above for path in self._known for above in upwards(path)}
        self._rule = re.compile(plan["rule"], re.I | re.S)
        self._holder = re.compile(plan["holder"], re.I | re.S)

    def written_around(self, path: bytes) -> bytes | None:
        """The grant that `path` is in, if that is written directly."""
        grant = next((each for each in upwards(path) if each in self.grants), None)
        return grant if grant and self.grants[grant] else None

    def root_of(self, path: bytes, is_folder: bool, is_link: bool = False) -> bytes | None:
        """The outermost protected path at or above the host's `path`, or None.

        What the policy names itself is not protected.
        """
        if not (grant := self.written_around(path)):
            return None
        ends = [match.end() for match in self._rule.finditer(path)]
        ends += [len(each) for each in upwards(path) if each.lower() in self._known]
        # A file or a link could stand in for a folder that has protected files in it.
        may_hold = self.holds(path) or (is_link and _IN_MODULES.search(path))
        if may_hold and not is_folder and not is_real_folder(path):
            ends.append(len(path))
        # Git takes a folder with a HEAD for a repository, and obeys the `config` beside it.
        is_head = grant == self._workspace and path.endswith(b"/HEAD") and not is_folder
        if is_head and not in_git(path[len(grant) :]) and not os.path.isfile(path):
            ends.append(len(path))
        end = min((end for end in ends if end > len(grant)), default=0)
        return path[:end] or None

    def holds(self, path: bytes) -> bool:
        """Whether a folder at `path` would have a protected file in it."""
        return path.lower() in self._above_known or bool(self._holder.search(path))

    def is_in_rest(self, path: bytes) -> bool:
        """Whether `path` is in the checkout around the workspace, and in no written folder."""
        if not (self.checkout and path.startswith(self.checkout + b"/")):
            return False
        return path not in self.grants and not any(map(self.grants.get, upwards(path)))

    def has_grant(self, path: bytes) -> bool:
        return any(below(grant, path) for grant in self.grants)


def in_git(path: bytes) -> bool:
    return b".git/" in path.lower()
