"""Starts and ends a worker's process, on Windows and elsewhere."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from ringfence.platform import portable

Process = subprocess.Popen[bytes]


def start(command: list[str], env: dict[str, str]) -> tuple[socket.socket, Process]:
    """Start a worker out of reach of Ctrl-C. The channel's descriptor is appended to `command`."""
    ours, theirs = portable.socket_pair()
    with theirs, contextlib.ExitStack() as undo:
        undo.callback(ours.close)
        process = _launch(command, env, theirs)
        undo.pop_all()
    return ours, process


if sys.platform == "win32":

    def _launch(command: list[str], env: dict[str, str], channel: socket.socket) -> Process:
        """Windows shares a socket through a message, which the worker reads from standard input."""
        process = subprocess.Popen(
            # A virtual environment's python.exe would start the real one as a second process.
            [getattr(sys, "_base_executable", command[0]), *command[1:], "-1"],
            env=env,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        assert process.stdin
        with process.stdin:  # A worker exits on empty input.
            process.stdin.write(channel.share(process.pid))
        return process

else:

    def _launch(command: list[str], env: dict[str, str], channel: socket.socket) -> Process:
        return subprocess.Popen(
            [*command, str(channel.fileno())],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[channel.fileno()],
            start_new_session=True,
        )


def inherited_channel(argument: str) -> socket.socket:
    """In the worker, its end of the channel. `argument` is what `start` appended to the command."""
    if sys.platform == "win32":
        return socket.fromshare(sys.stdin.buffer.read())
    return socket.socket(fileno=int(argument))


def end(process: Process, patience: float) -> None:
    try:
        process.wait(patience)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def forget(process: Process) -> None:
    process.returncode = process.returncode or 0  # Only a parent can wait for it.


def nameless_files(pid: int) -> Iterator[os.stat_result]:
    """The deleted files that the worker holds open, which still take space."""
    if sys.platform == "darwin":
        from ringfence.platform import darwin

        yield from darwin.nameless_files(pid)
    elif sys.platform == "win32":
        from ringfence.platform import windows

        yield from windows.nameless_files(pid)
    elif sys.platform == "linux":
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as held:
            for entry in held:
                with contextlib.suppress(OSError):
                    if not (found := entry.stat()).st_nlink:
                        yield found
