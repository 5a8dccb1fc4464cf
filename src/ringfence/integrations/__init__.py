"""Adapters for agent frameworks, a module for each. Only that module imports its framework."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def _needs(package: str) -> Iterator[None]:
    """Put around a framework's imports, so that a missing or old one says what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this adapter needs {package} ({error}); run: pip install --upgrade {package}",
            name=error.name,
        ) from error
