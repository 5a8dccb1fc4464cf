"""What a sandbox reports while it lives."""

import time as clock
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened: its `kind`, its details, and its Unix `time`."""

    kind: str
    data: dict[str, Any]
    time: float = field(default_factory=clock.time)


@dataclass(frozen=True, slots=True)
class Request:
    """What `approve` is asked: its `kind`, its `target`, and all else that bears on it."""

    kind: str
    target: str
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        """The whole request, with nothing that a terminal would act on or hide."""
        lines = [f"{self.kind}: {self.target}"]
        lines += [f"  {name}: {value}" for name, value in self.details.items()]
        return "\n".join("".join(map(_visible, line)) for line in lines)


def _visible(character: str) -> str:
    return character if character.isprintable() and character != "\\" else ascii(character)[1:-1]
