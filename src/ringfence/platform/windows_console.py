"""The Windows counterpart of the command line's `terminal` and `relay` modules.

The program's streams are always pipes. Output to a console is written as plain text.
"""

from __future__ import annotations

import codecs
import errno
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

from ringfence.errors import RingfenceError, printable

_CHUNK = 2**16
# A console acts on these control characters, and sends some replies as keys, which the user's shell
# would read.
_COMMANDS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


R = TypeVar("R", covariant=True)


class Process(Protocol[R]):
    """The part of `ringfence.Process` that is used here. `R` is its result."""

    def write(self, data: bytes, /) -> object: ...
    def close_stdin(self) -> object: ...
    def chunks(self) -> Iterator[tuple[str, bytes]]: ...
    def wait(self) -> R: ...


class Stderr(Protocol):
    """The command line's writer of ringfence's own messages."""

    mid_line: bool

    def say(self, text: str) -> None: ...


P = TypeVar("P", bound=Process[object])


class Terminal:
    def __init__(self, stderr: Stderr, *, raw: bool) -> None:
        self.stderr, self.raw = stderr, raw

    def say(self, text: str) -> None:
        self.stderr.say(text)


def is_interactive() -> bool:
    return False


@contextmanager
def connected(start: Callable[[], P], terminal: Terminal) -> Iterator[P]:
    """Start a process, and forward stdin to it. Ctrl-C closes its sandbox."""
    process = start()
    threading.Thread(target=_forward_stdin, args=[process], daemon=True).start()
    yield process


def _forward_stdin(process: Process[object]) -> None:
    # These errors mean that stdin or the process has ended.
    with suppress(OSError, RingfenceError), open(0, "rb", buffering=0, closefd=False) as stdin:
        is_typed = stdin.isatty()
        while data := stdin.read(_CHUNK):
            process.write(data.replace(b"\r\n", b"\n") if is_typed else data)
    process.close_stdin()


def stream_output(process: Process[R], terminal: Terminal) -> R:
    """Copy the process's output to ours: byte for byte, but to a console as plain text."""
    decoder = codecs.getincrementaldecoder("utf-8")
    decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
    for stream, data in process.chunks():
        ours = getattr(sys, stream)
        if ours.isatty() and (text := decoders[stream].decode(data)):
            data = _COMMANDS.sub(lambda found: printable(found[0]), text).encode()
            terminal.stderr.mid_line = not text.endswith("\n")
        elif ours.isatty():
            continue
        try:
            ours.buffer.write(data)
            ours.buffer.flush()
        except OSError as error:
            if error.errno == errno.EINVAL:  # how Windows reports a pipe with no reader
                raise BrokenPipeError from None
            raise
    return process.wait()
