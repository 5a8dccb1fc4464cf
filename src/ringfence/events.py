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
