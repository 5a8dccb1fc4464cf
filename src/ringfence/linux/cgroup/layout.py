"""Where the cgroup hierarchies are mounted, and where in each this process is."""

from __future__ import annotations

import os

from ringfence.linux.cgroup import files

UNIFIED = ""
"""The name that /proc/self/cgroup gives v2, where a v1 hierarchy has its controllers' names."""


class Hierarchy:
    """A mount at `point` of the part of a hierarchy below `root`. We are in the group `own`."""

    def __init__(self, point: str, root: str, own: str) -> None:
        self.point = point
        self.root = root
        self.own = own

    def folder(self, group: str) -> str | None:
        """The folder of a group, if this mount shows it."""
        below = relative(group, self.root)
        return None if below is None else os.path.normpath(f"{self.point}/{below}")

    def group(self, folder: str) -> str | None:
        """The group that a folder shows, if it is in this mount."""
        below = relative(folder, self.point)
        return None if below is None else os.path.normpath(os.path.join(self.root, below))


def relative(path: str, top: str) -> str | None:
    """What follows `top` in `path`, or None if the path is not at or below it."""
    top = top.rstrip("/") + "/"
    if ".." in path.split("/") or not (path + "/").startswith(top):
        return None
    return path[len(top) :]


def parse(mountinfo: str, membership: str) -> dict[str, Hierarchy]:
    """Each controller's hierarchy, from the text of /proc/self/mountinfo and /proc/self/cgroup."""
    own = {}
    for line in membership.splitlines():
        _, names, group = line.split(":", 2)
        own.update(dict.fromkeys(names.split(","), group))
    found = {}
    for line in mountinfo.splitlines():
        mount, _, source = line.partition(" - ")
        if not source.startswith(("cgroup ", "cgroup2 ")):
            continue
        root, point = map(_unescape, mount.split(" ")[3:5])
        options = source.rpartition(" ")[2].split(",")
        for name in [UNIFIED] if source.startswith("cgroup2") else options:
            if name in own and name not in found and relative(own[name], root) is not None:
                found[name] = Hierarchy(point, root, own[name])
    return found


def hierarchies() -> dict[str, Hierarchy]:
    try:
        return parse(files.read("/proc/self/mountinfo"), files.read("/proc/self/cgroup"))
    except FileNotFoundError:
        return {}


def _unescape(field: str) -> str:
    first, *rest = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)
