"""Adapters for agent frameworks, one module for each. Only that module imports its framework."""

import contextlib
from collections.abc import Iterator

from ringfence.extras import upgrade_command
from ringfence.result import Result


@contextlib.contextmanager
def _needs(package: str) -> Iterator[None]:
    """Put around a framework's imports, so that a missing or old one says what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this adapter needs {package} ({error}); run: {upgrade_command(package)}",
            name=error.name,
        ) from error


def _explained(text: str, result: Result) -> str:
    """`text`, followed by the limit or the denials behind a failure, for a model to act on."""
    lines = [] if result.reason == "exited" else [result.message]
    if not result.ok:
        lines += [f"Denied {each.kind} {each.target}; {each.fix}." for each in result.denials]
    if lines and text and not text.endswith("\n"):
        text += "\n"
    return text + "".join(f"ringfence: {line}\n" for line in lines)
