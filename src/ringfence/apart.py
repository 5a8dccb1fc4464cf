"""Starting a process of our own, out of the reach of the caller's terminal and signal settings."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any


def spawn(argv: Sequence[str], env: Mapping[str, str], actions: Sequence[tuple[Any, ...]]) -> int:
    """Returns its pid. `actions` are those of `os.posix_spawn`."""
    common: dict[str, Any] = {
        "file_actions": actions,
        "setsigmask": (),
        "setsigdef": signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
    }
    try:
        return os.posix_spawn(argv[0], list(argv), env, setsid=True, **common)
    except NotImplementedError:
        # Conda's Pythons, uv's and some on macOS can't. A group is enough to miss Ctrl-C, and each
        # job starts a session of its own.
        return os.posix_spawn(argv[0], list(argv), env, setpgroup=0, **common)
