"""Prints ringfence's own messages and JSON reports, with control characters escaped."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from ringfence.errors import printable as printable


class Stderr:
    """Writes ringfence's own lines to stderr, which a sandboxed program may be writing to too."""

    def __init__(self) -> None:
        self.mid_line = False
        """Whether the program left its last line on the terminal unfinished."""

    def say(self, text: str, newline: str = "\n", details: Iterable[str] = ()) -> None:
        """Print a line, and any details below it. A closed stderr is ignored."""
        start, self.mid_line = newline if self.mid_line else "", False
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{start}ringfence: {printable(text)}{newline}")
            sys.stderr.writelines(f"  {printable(line)}{newline}" for line in details)
            sys.stderr.flush()


stderr = Stderr()
say = stderr.say


def print_json(document: object, indent: int | None = None) -> None:
    """Print a report on stdout, in ASCII, so that no terminal acts on what it holds."""
    import json

    print(json.dumps(document, indent=indent))
