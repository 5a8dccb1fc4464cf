"""Finds the host's FIFOs and unix sockets in granted folders, for walls that have no supervisor."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat

from ringfence.linux import landlock
from ringfence.plan.access import Access

MAX_SEARCHED = 100_000  # names, the shallowest first
MAX_MASKED = 256


def masked(access: Access) -> Access:
    """`access`, with those withheld that are there now and that the policy doesn't name."""
    kinds = [stat.S_IFIFO, *[stat.S_IFSOCK] * (landlock.abi() < landlock.FIRST_WITH_CONNECT)]
    skipped = {*access.hidden, *access.withheld, *(path for path, _ in access.grants)}
    folders = [path for path, mode in access.grants if mode != "overlay" and path != "/sys"]
    found, left = [], MAX_SEARCHED
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as scan:
            for entry in itertools.islice(scan, left):
                left -= 1
                if entry.is_file(follow_symlinks=False) or entry.path in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif not entry.is_symlink() and _kind(entry) in kinds:
                    found.append(entry.path)
        if not left:
            break
    return access._replace(withheld=[*access.withheld, *found[:MAX_MASKED]])


def _kind(entry: os.DirEntry[str]) -> int:
    try:
        return stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)
    except OSError:
        return 0
