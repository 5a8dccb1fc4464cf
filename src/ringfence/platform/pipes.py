"""Pipes in the place of files: one that has a path, and one that holds given data."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

_BUFFER = 1 << 16


@contextlib.contextmanager
def named(open_path: Callable[[str], None], feed: Callable[[int], None]) -> Iterator[None]:
    """A pipe for a reader that takes only a path.

    `open_path` must open the path before it returns. `feed` gets the writing end, and owns it.
    """
    if sys.platform == "win32":
        feed(_connect_named_pipe(open_path))
        yield
    else:
        inner, outer = os.pipe()
        feed(outer)
        try:
            open_path(f"/dev/fd/{inner}")
            yield
        finally:
            os.close(inner)


if sys.platform == "win32":

    def _connect_named_pipe(open_path: Callable[[str], None]) -> int:
        """The pipe takes one reader, so once `open_path` has opened it nobody else can."""
        import _winapi
        import msvcrt

        name, outbound = rf"\\.\pipe\ringfence-{os.urandom(16).hex()}", 2
        mode = outbound | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
        pipe = _winapi.CreateNamedPipe(name, mode, 0, 1, _BUFFER, 0, 0, _winapi.NULL)
        fd = msvcrt.open_osfhandle(pipe, os.O_NOINHERIT)
        try:
            open_path(name)
        except BaseException:
            os.close(fd)
            raise
        return fd


def holding(data: bytes, thread_name: str) -> BinaryIO:
    """The reading end of a pipe, which a thread fills with `data`."""
    out, into = os.pipe()

    def fill() -> None:
        with contextlib.suppress(BrokenPipeError), open(into, "wb") as pipe:
            pipe.write(data)

    threading.Thread(target=fill, name=thread_name, daemon=True).start()
    return open(out, "rb")
