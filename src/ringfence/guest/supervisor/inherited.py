"""Starts a private layer with the changes that earlier sandboxes left held back.

The host writes them to the layer's file `offered`, as `workspace/inherited.py` describes. The
supervisor takes those that this sandbox may see and change, and lists their paths in `adopted`.
"""

from __future__ import annotations

import contextlib
import marshal
import os
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.git_filter import save

if TYPE_CHECKING:
    from ringfence.guest.supervisor.private import PrivateLayer


def adopt(layer: PrivateLayer, folder: bytes) -> None:
    """Call it before any program has run. What fails stays in its pending set."""
    adopted, failed = set(), set()
    offered = folder + b"/offered"
    with contextlib.suppress(OSError, EOFError, ValueError), open(offered, "rb") as file:
        while True:
            path, stamp, *new = marshal.load(file)
            try:
                _put(layer, path, stamp, *new)
                adopted.add(path)
            except OSError:
                failed.add(path)
            layer.conclude(path not in failed)
    with contextlib.suppress(OSError):
        os.unlink(offered)
        if adopted - failed:
            save(folder + b"/adopted", b"\0".join(adopted - failed))


def _put(
    layer: PrivateLayer, path: bytes, stamp: object, kind: str, mode: int, data: bytes, time: int
) -> None:
    """With no `kind`, delete. The stamp is checked once the base has been copied."""
    copy = layer.claim(path, kind == "folder", kind == "link")
    if stamp != _stamp(path):
        raise FileExistsError(path)
    if kind == "file":
        save(copy, data, mode)
        os.utime(copy, ns=(time, time))
    elif kind == "folder":
        os.makedirs(copy, mode | 0o700, exist_ok=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if _stamp(copy) == "folder" else os.unlink)(copy)
        if kind == "link":
            os.symlink(data, copy)


def _stamp(path: bytes) -> object:
    if not os.path.lexists(path) or os.path.realpath(above := os.path.dirname(path)) != above:
        return None
    if os.path.isdir(path) and not os.path.islink(path):
        return "folder"
    found = os.lstat(path)
    return found.st_ino, found.st_ctime_ns
