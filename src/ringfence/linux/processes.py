"""Watches a sandbox's processes from outside, through a descriptor of the /proc that it sees."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.linux import calls

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    pid: str
    threads: int
    resident: int  # bytes, with all that it shares


class ProcessTable:
    """Every process but the guest, which is ours: all in `proc` for pid 1, else its descendants."""

    def __init__(self, proc: int, guest_pid: int = 1) -> None:
        self._proc = proc
        self._guest = str(guest_pid)

    def scan(self) -> tuple[list[Process], float, float]:
        """The processes; their CPU seconds, with those of the reaped; and the kernel's part."""
        found, user, kernel = [], 0, 0
        for pid in self._pids():
            fields = self._read(f"{pid}/stat").rpartition(b")")[2].split()
            if not fields:
                continue
            user, kernel = user + int(fields[13]), kernel + int(fields[14])
            if pid != self._guest:
                user, kernel = user + int(fields[11]), kernel + int(fields[12])
                threads, resident = int(fields[17]), int(fields[21]) * _PAGE
                if fields[0] == b"Z" and threads > 1:
                    pid = self._living_thread(pid)
                    resident = _kilobytes(self._read(f"{pid}/status"), b"VmRSS:")
                found.append(Process(pid, threads, resident))
        return found, (user + kernel) / _TICKS, kernel / _TICKS

    def memory(self, process: Process) -> int:
        """Its share of the memory that no file backs, so that shared pages count once."""
        if text := self._read(f"{process.pid}/smaps_rollup"):
            return _kilobytes(text, b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")
        # A process can close that file to us, and is then charged for all that it maps.
        return _kilobytes(
            self._read(f"{process.pid}/status"), b"RssAnon:", b"RssShmem:", b"VmSwap:"
        )

    def nameless_files(self) -> Iterator[os.stat_result]:
        """Files that are held but in no folder: deleted ones, memfds and shared memory.

        Only root may look at those that are mapped and no longer open.
        """
        seen = set()
        for pid in self._pids():
            for name in self._held_files(pid) if pid != self._guest else ():
                try:
                    found = os.stat(name, dir_fd=self._proc)
                except OSError:
                    continue
                if not found.st_nlink and (found.st_dev, found.st_ino) not in seen:
                    seen.add((found.st_dev, found.st_ino))
                    yield found

    def _held_files(self, pid: str) -> list[str]:
        folders = (f"{pid}/fd", f"{pid}/map_files") if os.geteuid() == 0 else (f"{pid}/fd",)
        return [f"{folder}/{name}" for folder in folders for name in self._list(folder)]

    def written(self) -> int:
        """Bytes sent to disk by the processes that exist, and the children they waited for."""
        total = 0
        for pid in self._pids():
            text = self._read(f"{pid}/io") if pid != self._guest else b""
            total += int(text.partition(b"\nwrite_bytes:")[2].partition(b"\n")[0] or 0)
        return total

    def kill(self, process: Process) -> None:
        with contextlib.suppress(OSError):
            fd = os.open(process.pid.partition("/")[0], os.O_RDONLY, dir_fd=self._proc)
            try:
                calls.pidfd_send_signal(fd, signal.SIGKILL)
            finally:
                os.close(fd)

    def _living_thread(self, pid: str) -> str:
        others = [thread for thread in self._list(f"{pid}/task") if thread != pid]
        return f"{pid}/task/{others[0]}" if others else pid

    def _pids(self) -> list[str]:
        if self._guest == "1":
            return [name for name in self._list(".") if name.isdigit()]
        found = [self._guest]
        for pid in found:
            for thread in self._list(f"{pid}/task"):
                found += self._read(f"{pid}/task/{thread}/children").decode().split()
        return list(dict.fromkeys(found))  # An orphan may move while we look.

    def _list(self, folder: str) -> list[str]:
        try:
            fd = os.open(folder, os.O_RDONLY, dir_fd=self._proc)
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            return []
        try:
            return os.listdir(fd)
        except OSError:
            return []
        finally:
            os.close(fd)

    def _read(self, name: str) -> bytes:
        try:
            fd = os.open(name, os.O_RDONLY, dir_fd=self._proc)
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            return b""
        try:
            text = part = os.read(fd, 4096)
            while len(part) > 4000:
                text += (part := os.read(fd, 4096))
            return text
        except OSError:
            return b""
        finally:
            os.close(fd)


def _kilobytes(text: bytes, *keys: bytes) -> int:
    values = (text.partition(b"\n" + key)[2].split(None, 1) for key in keys)
    return sum(int(value[0]) for value in values if value) * 1024
