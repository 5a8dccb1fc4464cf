"""What ringfence itself says on the terminal."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from ringfence.errors import printable as printable


class _Cursor:
    mid_line = False
    """A program left its last line on the terminal unfinished."""


cursor = _Cursor()


def say(text: str, newline: str = "\n", details: Iterable[str] = ()) -> None:
    """Print a line on stderr, and any details below it. If nobody listens, the status tells."""
    start, cursor.mid_line = newline if cursor.mid_line else "", False
    with suppress(OSError, ValueError):
        sys.stderr.write(f"{start}ringfence: {printable(text)}{newline}")
        sys.stderr.writelines(f"  {printable(line)}{newline}" for line in details)
        sys.stderr.flush()


def print_json(document: object, indent: int | None = None) -> None:
    """Print a report on stdout, in ASCII, so that no terminal acts on what it holds."""
    import json

    print(json.dumps(document, indent=indent))
