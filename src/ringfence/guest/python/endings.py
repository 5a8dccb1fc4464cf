"""What an interpreter does when its script ends. Python under WebAssembly runs this file too."""

from __future__ import annotations

import _io
import contextlib
import gc
import sys
from typing import Any

_BUFFERED = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)


def exit_status(code: object) -> int:
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF if -(2**63) <= code < 2**63 else 0xFF
    with contextlib.suppress(Exception):
        print(code, file=sys.stderr)
    return 1


def report(error: BaseException, status: int) -> int:
    details: Any = (type(error), error, error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = details
    try:
        sys.excepthook(*details)
    except SystemExit as request:
        return exit_status(request.code)
    except BaseException as broken:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(broken), broken, broken.__traceback__)
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(*details)
    return status


def flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = False
    return flushed


def flush_files() -> None:
    for thing in gc.get_objects():
        if type(thing) in _BUFFERED:
            with contextlib.suppress(Exception):
                thing.flush()
