"""Puts a git folder from outside the workspace at `.git`, in the records that a review goes by.

A linked worktree, a submodule's checkout and a repository's subfolder have such a folder. With it
grafted into both trees, every rule about `.git` holds as in an ordinary clone.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import GIT, is_in_git
from ringfence.workspace.replica import Manifest


class GitLayer(NamedTuple):
    """The changes to the git `folder`, as an overlay's upper folder or a copy with a `manifest`."""

    folder: str
    layer: int
    manifest: Manifest | None
    protected: Callable[[str], bool]  # of a path that begins with `.git`


def merged(manifest: Manifest, git: GitLayer) -> Manifest:
    """One manifest for the copies of a workspace and of its git folder."""
    below = {f"{GIT}/{path}".rstrip("/"): stamps for path, stamps in (git.manifest or {}).items()}
    return {**manifest, "": {**manifest.get("", {}), GIT: (0, 0)}, **below}


def is_contested(layer: int) -> bool:
    """Whether the workspace's own layer has a `.git` folder, as after `git init` in a subfolder."""
    try:
        return stat.S_ISDIR(os.lstat(GIT, dir_fd=layer).st_mode)
    except OSError:
        return False


def forget(baseline: Baseline) -> None:
    """Drop all that is known of `.git`, which is to be the workspace's own from now on."""
    for path in filter(is_in_git, baseline.agreements()):
        baseline.inherit(path)
    baseline.listings = {path: v for path, v in baseline.listings.items() if not is_in_git(path)}
    baseline.learned = {path: v for path, v in baseline.learned.items() if not is_in_git(path)}
    baseline.agreed = {path: v for path, v in baseline.agreed.items() if not is_in_git(path)}
    baseline.agreed.get("", {}).pop(GIT, None)
    baseline.seen = {path for path in baseline.seen if not is_in_git(path)}
    baseline.sealed = {path for path in baseline.sealed if not is_in_git(path)}
