"""Describes a sandbox's mounts as data. The host plans them, and `mount_builder` applies them.

The *template* holds the mounts that all sandboxes of one plan share. The `fresh` ones are each
sandbox's own.
"""

from __future__ import annotations

import stat
from typing import Literal, NamedTuple

# Where the template keeps what the fresh mounts are made from. The last of them covers it.
STAGE = "/.ringfence/run"
# The kinds that every sandbox has to have its own of.
OWN = ("scratch", "overlay", "workdir", "proc", "devpts")
WHITEOUT = stat.S_IFCHR
TERMINALS = "newinstance,ptmxmode=0666,mode=0620,max=64"


MountKind = Literal[
    "bind",
    "device",
    "copy",
    "text",
    "cover",
    "link",
    "scratch",
    "overlay",
    "mask",
    "pin",
    "root",
    "workdir",
    "carry",
    "proc",
    "devpts",
    "anchor",
    "support",
]


class Mount(NamedTuple):
    """One step of a plan. Paths are absolute, with no link in them.

    bind     the host's `source`
    device   the host's device node `source`
    copy     a copy of the host's small file `source`
    text     a file that holds `source`
    cover    the same, over a file of the host's
    link     a link to `source`
    scratch  the folder called `source` in the sandbox's scratch space
    overlay  the host's `source`, with changes kept in scratch space
    mask     an empty folder, or an unreadable file, over what is there; if it is `optional`, the
             overlay around it has a whiteout in its place
    pin      what is there, as a mount point, so that it can't be renamed or replaced
    root     the image in the host's `source`, with changes kept in scratch space; its target is ""
    workdir  a folder of that root as a mount of its own, called `source` in scratch space
    carry    what the template has there, in that root
    proc, devpts

    Only back ends that hand their mounts to another program use these two:

    anchor   a folder above other mounts, made a mount point so that it can't be renamed
    support  a container's folder of small generated files
    """

    kind: MountKind
    target: str
    source: str = ""
    writable: bool = False
    noexec: bool = False
    folder: bool = True
    identity: tuple[int, int] | None = None  # device and inode that `source` must still have
    born: int = 0  # tells a file from an earlier one that had its inode number
    owner: tuple[int, int] | None = None  # whose files appear as the sandbox user's
    ours: bool = True  # the parent is no host folder, so a mount point may be made in it
    optional: bool = False  # it may be left read-only, if it can't be made writable
    fresh: bool = False
    name: str = ""  # of its source in the stage
    # Files that an overlay shows in place of the host's: relative path, contents, mode and mtime.
    # With the mode `WHITEOUT`, it shows none there.
    stand_ins: tuple[tuple[str, bytes, int, int], ...] = ()
    endpoint: bool = False  # it is over a socket or FIFO, which the host's programs remove at will
