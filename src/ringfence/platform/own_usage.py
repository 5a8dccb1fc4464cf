"""What a wasm worker's process has used, and the limits that the system can hold it to."""

import contextlib
import os
import sys

if sys.platform != "win32":
    import resource

_OWN_FILES = 16  # wasmtime's and the worker's


def memory() -> int:
    """Resident bytes, without the files that are mapped."""
    if sys.platform == "linux":
        return _read_memory()
    if sys.platform == "darwin":
        from ringfence.platform import darwin

        return darwin.usage(os.getpid()).memory
    if sys.platform == "win32":
        import ctypes

        # PROCESS_MEMORY_COUNTERS: two 32-bit numbers, then eight sizes. The second is resident.
        counters = (ctypes.c_size_t * 9)()
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(
            this_process, counters, ctypes.sizeof(counters)
        )
        return int(counters[2])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


_statm = -1


def _read_memory() -> int:
    global _statm
    if _statm < 0:  # It stays open, since a job may use up every descriptor.
        _statm = os.open("/proc/self/statm", os.O_RDONLY)
    _, resident, shared, *_ = os.pread(_statm, 256, 0).split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE")


def written() -> int:
    """Bytes sent to disk, or 0 where that isn't counted."""
    if sys.platform == "win32":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_oublock * 512


def limit(file_size: int | None, open_files: int | None, folders: int = 0) -> None:
    """Only soft limits, so that the next job can have others. No wasm code can raise them."""
    if sys.platform == "win32":
        return
    wanted = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: file_size,
        resource.RLIMIT_NOFILE: open_files and open_files + _OWN_FILES + 2 * folders,
    }
    for which, soft in wanted.items():
        hard = resource.getrlimit(which)[1]
        if soft is None or 0 <= hard < soft:
            soft = hard
        with contextlib.suppress(ValueError):  # macOS has no unlimited number of files.
            resource.setrlimit(which, (soft, hard))
