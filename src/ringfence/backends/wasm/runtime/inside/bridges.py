"""Stands in for what WASI lacks, mostly by calls to the host. None of this is a boundary."""

import asyncio.selector_events
import builtins
import functools
import io
import operator
import os
import selectors
import signal
import sys
import time
from typing import Any, NoReturn

import wit_world as host

_SIDE_IN, _SIDE_OUT = 10, 11  # as in `wire`
_LONGEST_NAP = 3600.0
_write_some, _open = os.write, io.open
_LANDMARK = 0x5EED1E55  # a recursion limit that stands out in memory


def install() -> None:
    vars(time)["sleep"] = sleep
    vars(os)["_exit"] = vars(sys.modules["posix"])["_exit"] = leave
    vars(os)["write"] = write
    vars(builtins)["open"] = vars(io)["open"] = Opener()
    # No descriptor is ever inherited, since there is no exec.
    vars(os)["set_inheritable"] = _nothing
    # With no threads, nothing needs the socket pair that wakes a loop.
    for name in ("_make_self_pipe", "_close_self_pipe", "_write_to_self"):
        setattr(asyncio.selector_events.BaseSelectorEventLoop, name, _nothing)
    vars(selectors)["DefaultSelector"] = Selector
    sys.meta_path.append(Explainer)


def _nothing(*_: object) -> None:
    pass


def sleep(seconds: float, /) -> None:
    """Delay execution for a number of seconds."""
    if not isinstance(seconds, float):
        seconds = operator.index(seconds)
    if not seconds >= 0:
        raise ValueError("sleep length must be non-negative")
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        host.sleep(min(left, _LONGEST_NAP))


def leave(status: int) -> NoReturn:
    host.leave(status & 0xFF)
    raise AssertionError


def write(fd: int, data: Any, /) -> int:
    """Write all of it, as a blocking descriptor does elsewhere. WASI takes 4 KiB at a time."""
    rest = memoryview(data).cast("B")
    size = len(rest)
    while rest := rest[_write_some(fd, rest) :]:
        pass
    return size


class Output(io.FileIO):
    def write(self, data: Any) -> int:
        return write(self.fileno(), data)


def output(fd: int, buffered: bool) -> io.TextIOWrapper:
    name, errors = ("<stdout>", "surrogateescape") if fd == 1 else ("<stderr>", "backslashreplace")
    raw = Output(fd, "w", closefd=False)
    raw.name = name
    below = io.BufferedWriter(raw) if buffered else raw
    stream = io.TextIOWrapper(below, "utf-8", errors, write_through=not buffered)
    vars(stream)["mode"] = "w"
    return stream


class Void(io.RawIOBase):
    name = os.devnull

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return 0

    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class Opener:
    """`open`, with the null device that WASI lacks. A function would bind to a class."""

    def __init__(self) -> None:
        functools.update_wrapper(self, _open)

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        try:
            return _open(file, mode, *arguments, **options)
        except BaseException as error:
            if not isinstance(error, OSError) or error.filename != Void.name:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
        return Void() if "b" in mode else io.TextIOWrapper(Void(), "utf-8")


class Selector(selectors.SelectSelector):
    def select(self, timeout: float | None = None) -> Any:
        if self.get_map():
            return super().select(timeout)
        if timeout is None or timeout > 0:
            host.sleep(float(min(timeout or _LONGEST_NAP, _LONGEST_NAP)))
        return []


class Explainer:
    """The last finder, which says why an import can't work here."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # A search that imports nothing, or a finder added since, must get its usual answer.
        importing = sys._getframe(1).f_back
        if not importing or importing.f_code.co_name != "_find_and_load_unlocked":
            return
        if sys.meta_path[-1] is not Explainer:
            return
        why = (
            "Python for WebAssembly is built without it"
            if name in sys.stdlib_module_names
            else "wasm has the standard library and pure Python in the workspace, "
            "and can't load a native package"
        )
        message = f'No module named {name!r} ({why}; isolation="process" has no such limit)'
        raise ModuleNotFoundError(message, name=name)


class Side(Void):
    """The channel on which cells come and their answers go."""

    def readinto(self, buffer: Any) -> int:
        data = host.receive(len(buffer)).encode("latin-1")
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        if part := bytes(data[: 1 << 18]):
            host.send(part.decode("latin-1"))
        return len(part)


def open_for_kernel(file: Any, *arguments: Any, **options: Any) -> Any:
    if file == _SIDE_IN:
        return io.BufferedReader(Side())
    if file == _SIDE_OUT:
        return io.BufferedWriter(Side())
    return _open(file, *arguments, **options)


def accept_interrupts() -> None:
    import _signal

    limit = sys.getrecursionlimit()
    signal.signal(signal.SIGINT, _nothing)
    sys.setrecursionlimit(_LANDMARK)
    host.locate(id(_signal.SIG_DFL), id(_signal.SIG_IGN), id(_nothing), _LANDMARK)
    sys.setrecursionlimit(limit)


def exchange(request: bytes) -> bytes:
    return host.call_tool(request.decode("latin-1")).encode("latin-1")  # type: ignore[no-any-return]
