"""Reads /proc. It runs on the host and in guests, so it imports only `os`, on any platform.

A process can end, or close its files to the reader, at any moment. What is read of a process is
therefore empty, or None, in that case. Only the mount table raises, since checks rely on it.

`proc` is a descriptor of a /proc, such as the one that a sandbox sees. None means the reader's.
"""

from __future__ import annotations

import os

_CHUNK = 4096
_FULL_CHUNK = 4000  # The kernel returns whole lines, so a read can fall short of the chunk.
_PF_FORKNOEXEC = 0x40


def fd_path(fd: int) -> str:
    """A path that leads to the caller's own open file, whatever has become of its name."""
    return f"/proc/self/fd/{fd}"


def read(name: str, proc: int | None = None) -> bytes:
    """A small file, named from the top of /proc, as in "12/cmdline" or "loadavg"."""
    try:
        fd = _open(name, proc)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return b""
    try:
        text = part = os.read(fd, _CHUNK)
        while len(part) > _FULL_CHUNK:
            text += (part := os.read(fd, _CHUNK))
        return text
    except OSError:
        return b""
    finally:
        os.close(fd)


def listdir(name: str, proc: int | None = None) -> list[str]:
    """The names in a folder, which is named as for `read`."""
    try:
        fd = _open(name, proc)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return []
    try:
        return os.listdir(fd)
    except OSError:
        return []
    finally:
        os.close(fd)


def _open(name: str, proc: int | None) -> int:
    return os.open(f"/proc/{name}" if proc is None else name, os.O_RDONLY, dir_fd=proc)


def field(text: bytes, key: bytes) -> bytes:
    """The first word after "key:" in a file such as status, fdinfo or io, or b"" if it has none.

    The file's first line is never matched: in status, that holds a name that the program chose.
    """
    words = text.partition(b"\n%s:" % key)[2].partition(b"\n")[0].split(None, 1)
    return words[0] if words else b""


def pids(proc: int | None = None) -> list[int]:
    return [int(name) for name in listdir(".", proc) if name.isdigit()]


def threads(pid: int, proc: int | None = None) -> list[int]:
    return [int(name) for name in listdir(f"{pid}/task", proc)]


def children(pid: int, proc: int | None = None) -> list[int]:
    """The children of all its threads. A kernel without CONFIG_PROC_CHILDREN shows none."""
    return [
        int(child)
        for thread in listdir(f"{pid}/task", proc)
        for child in read(f"{pid}/task/{thread}/children", proc).split()
    ]


class Stat:
    """The fields of /proc/PID/stat. Times are in clock ticks: see `seconds`."""

    __slots__ = ("_fields",)

    def __init__(self, fields: list[bytes]) -> None:
        self._fields = fields  # those after the command's name

    @property
    def is_zombie(self) -> bool:
        """Whether its first thread has ended. Others may still run."""
        return self._fields[0] == b"Z"

    @property
    def is_running(self) -> bool:
        """Whether any of its threads is alive."""
        return not self.is_zombie or self.threads > 1

    @property
    def parent(self) -> int:
        return int(self._fields[1])

    @property
    def terminal(self) -> int:
        """The device number of its controlling terminal, or 0."""
        return int(self._fields[4])

    @property
    def is_copy(self) -> bool:
        """Whether it was forked, and has executed no other program since."""
        return bool(int(self._fields[6]) & _PF_FORKNOEXEC)

    @property
    def own_ticks(self) -> tuple[int, int]:
        """Its time in user mode, and in the kernel."""
        return int(self._fields[11]), int(self._fields[12])

    @property
    def reaped_ticks(self) -> tuple[int, int]:
        """The same of the children that it has waited for."""
        return int(self._fields[13]), int(self._fields[14])

    @property
    def cpu_time(self) -> float:
        """Its CPU seconds, with those of the children that it has waited for."""
        return seconds(sum(map(int, self._fields[11:15])))

    @property
    def threads(self) -> int:
        return int(self._fields[17])

    @property
    def resident_pages(self) -> int:
        return int(self._fields[21])


def stat(pid: int, proc: int | None = None) -> Stat | None:
    # The command's name may hold spaces and brackets, so the fields start after the last ")".
    fields = read(f"{pid}/stat", proc).rpartition(b")")[2].split()
    return Stat(fields) if fields else None


def seconds(ticks: int) -> float:
    return ticks / os.sysconf("SC_CLK_TCK")


class MountInfo:
    """One line of mountinfo. Paths are unescaped."""

    __slots__ = ("device", "filesystem", "point", "read_only", "root", "super_options")

    def __init__(self, line: bytes) -> None:
        fields = line.split(b" ")
        self.device = fields[2]
        """As b"major:minor"."""
        self.root = _unescape(fields[3])
        """The folder of the file system that is mounted."""
        self.point = _unescape(fields[4])
        self.read_only = fields[5].startswith(b"ro")
        self.filesystem = os.fsdecode(fields[fields.index(b"-") + 1])
        self.super_options = os.fsdecode(fields[-1]).split(",")


def mountinfo(own: int | None = None) -> bytes:
    """The text of the caller's mount table. `own` is a descriptor of its folder /proc/self."""
    name = "/proc/self/mountinfo" if own is None else "mountinfo"
    with open(os.open(name, os.O_RDONLY, dir_fd=own), "rb") as file:
        return file.read()


def mounts(text: bytes) -> list[MountInfo]:
    """Parse the text of a mount table. A later mount at a point covers an earlier one."""
    return [MountInfo(line) for line in text.split(b"\n") if line]


def _unescape(escaped: bytes) -> str:
    first, *rest = escaped.split(b"\\")
    return os.fsdecode(first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest))
