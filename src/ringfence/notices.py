"""Word of a long wait. The library prints nothing, so only the command line listens."""

from collections.abc import Callable

listeners: list[Callable[[str], object]] = []


def announce(text: str) -> None:
    for listener in listeners:
        listener(text)
