"""Adapters for agent frameworks, a module for each. Only that module imports its framework."""

import contextlib
from collections.abc import Iterator

from ringfence.extras import upgrade_command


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
