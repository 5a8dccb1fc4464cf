"""Progress messages for long waits. Only the command line prints them."""

from collections.abc import Callable

listeners: list[Callable[[str], object]] = []


def announce(text: str) -> None:
    for listener in listeners:
        listener(text)
