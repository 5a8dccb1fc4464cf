"""The caller's system calls that differ between Windows, macOS and Linux.

Only `wasm` runs on Windows, so the other back ends call the system directly.
"""

import contextlib
import os
import selectors
import signal
import socket
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ringfence.errors import Unavailable

WINDOWS = sys.platform == "win32"

# A wait status has these numbers on every host. Windows lacks or renumbers the signals.
SIGKILL, SIGPIPE, SIGXFSZ = 9, 13, 25
_SIGNALS = {"SIGABRT": 6, "SIGKILL": SIGKILL, "SIGPIPE": SIGPIPE, "SIGXFSZ": SIGXFSZ}

LONGEST_WAIT = 0.1 if WINDOWS else -1
"""For a lock. On Windows, Ctrl-C is noticed only between waits."""

STATE_HOME = "~/AppData/Local" if WINDOWS else "~/.local/state"

LINK_TAG = 0x20000000
"""Set in the tag of a reparse point that stands for another name."""

_WSL = "WSL 2 (`wsl --install`)"

if sys.platform == "win32":
    from ringfence.platform.windows import Selector as Selector
    from ringfence.platform.windows import open_unfollowed as open_unfollowed
    from ringfence.platform.windows import socket_pair as socket_pair

    def after_fork(callback: Callable[[], object]) -> None:
        """Windows has no fork."""

    def user_id() -> int:
        return 0  # as in every `st_uid`

else:
    Selector, socket_pair = selectors.DefaultSelector, socket.socketpair

    def after_fork(callback: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=callback)

    def user_id() -> int:
        return os.geteuid()

    def open_unfollowed(path: str) -> int:
        """Open a file for reading, and fail if it is a link."""
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def allow_descriptors(count: int) -> None:
    """Raise this process's soft limit to `count`, as far as the hard one lets it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := min(count, hard) if hard >= 0 else count):
            with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own.
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def descriptor_space(count: int) -> int:
    """The room that `recvmsg` needs for `count` descriptors, or 0 where none can be passed."""
    if sys.platform == "win32":
        return 0
    return socket.CMSG_SPACE(4 * count)


def terminal_selector() -> selectors.BaseSelector:
    """select fails on a descriptor above 1023, and macOS's poll on a terminal."""
    return selectors.SelectSelector() if sys.platform == "darwin" else selectors.PollSelector()


def require_backend(backend: str, isolation: str) -> None:
    if WINDOWS and (backend != "wasm" if backend != "auto" else isolation != "wasm"):
        raise Unavailable(
            'backend: only wasm runs on Windows itself; set isolation="wasm" for Python code and '
            f"WASI programs, or run this program in {_WSL} or a Linux container or virtual machine"
        )


def refuse_on_windows(what: str, fix: str = "") -> None:
    if WINDOWS:
        raise Unavailable(f"{what}: not available on Windows; {fix}{fix and ', or '}use {_WSL}")


def signal_number(name: str) -> int:
    import signal

    return _SIGNALS.get(name) or signal.Signals[name]


def signal_name(number: int) -> str:
    import signal

    try:
        return signal.Signals(number).name
    except ValueError:
        return next((name for name in _SIGNALS if _SIGNALS[name] == number), f"signal {number}")


def slashed(path: str) -> str:
    """The caller's spelling of a path, with the separator that every sandbox uses."""
    return path.replace("\\", "/") if WINDOWS else path


def is_plain(name: str) -> bool:
    """Whether a path has only names and slashes in it: no Windows drive or stream."""
    return not WINDOWS or not ("\\" in name or ":" in name)


def is_link(found: os.stat_result) -> bool:
    """Whether the status is that of a link or a junction. `lstat` shows a junction as a folder."""
    return stat.S_ISLNK(found.st_mode) or bool(getattr(found, "st_reparse_tag", 0) & LINK_TAG)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether the status is that of a real folder, not of a link to one."""
    is_junction = WINDOWS and is_link(entry.stat(follow_symlinks=False))
    return entry.is_dir(follow_symlinks=False) and not is_junction


def is_there(path: str) -> bool:
    """As `os.path.lexists`, which is slower where `access` can answer."""
    return os.path.lexists(path) if WINDOWS else os.access(path, os.F_OK, follow_symlinks=False)


def changed_at(found: os.stat_result) -> int:
    """On Windows `st_ctime` is the file's birth, so a change with a forged time is missed."""
    return max(found.st_ctime_ns, found.st_mtime_ns) if WINDOWS else found.st_ctime_ns


def inner_path(path: str) -> str:
    """What a sandbox calls the host's absolute `path`: C:\\a is /c/a."""
    if not WINDOWS or path[1:3] not in (":/", ":\\"):
        return path
    return f"/{path[0].lower()}{slashed(path[2:])}"


def quote_for_shell(word: str) -> str:
    """The word as the user would type it in this system's shell."""
    import shlex
    import subprocess

    return subprocess.list2cmdline([word]) if WINDOWS else shlex.quote(word)


def system_variables() -> dict[str, str]:
    """The environment variables without which no process starts on this system."""
    names = ("SYSTEMROOT", "PROCESSOR_ARCHITECTURE") if WINDOWS else ()
    return {name: os.environ[name] for name in names if name in os.environ}


def spawn(argv: Sequence[str], env: Mapping[str, str], actions: Sequence[tuple[Any, ...]]) -> int:
    """Start a helper process out of reach of the caller's terminal and signal settings.

    Returns the pid. `actions` are those of `os.posix_spawn`.
    """
    common: dict[str, Any] = {
        "file_actions": actions,
        "setsigmask": (),
        "setsigdef": signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
    }
    try:
        return os.posix_spawn(argv[0], list(argv), env, setsid=True, **common)
    except NotImplementedError:
        # Conda's Pythons, uv's and some on macOS lack `setsid` here. A new process group also
        # escapes Ctrl-C, and each job starts a session of its own.
        return os.posix_spawn(argv[0], list(argv), env, setpgroup=0, **common)
