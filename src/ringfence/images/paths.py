"""Follows paths as a sandbox would: a link never leads out of the root."""

import errno
import os

_MAX_LINKS = 40
_MAX_STEPS = 512


def follow(root: str, path: str) -> str:
    """`path` inside `root` with no link left in it. The end of it need not exist."""
    done: list[str] = []
    pending, links = path.split("/")[::-1], 0
    for _ in range(_MAX_STEPS):
        if not pending:
            return "/" + "/".join(done)
        name = pending.pop()
        if name == "..":
            del done[-1:]
        elif name not in ("", "."):
            here = "/".join((root, *done, name))
            if not os.path.islink(here):
                done.append(name)
                continue
            if (links := links + 1) > _MAX_LINKS:
                break
            text = os.readlink(here)
            done = [] if text.startswith("/") else done
            pending += text.split("/")[::-1]
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
