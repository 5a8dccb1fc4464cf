"""What ringfence itself says on the terminal."""

import sys
from contextlib import suppress


def printable(text: str) -> str:
    """Text that a sandbox may have made, unable to move the cursor or fake a line of ours."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Print one line on stderr. If nobody listens there, the exit status still tells."""
    with suppress(OSError, ValueError):
        sys.stderr.write(f"ringfence: {printable(text)}\n")
        sys.stderr.flush()


def print_json(document: object, indent: int | None = None) -> None:
    """Print a report on stdout, in ASCII, so that no terminal acts on what it holds."""
    import json

    print(json.dumps(document, indent=indent))
