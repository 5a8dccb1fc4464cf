"""What a job is given and how it ended, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Reader = Callable[[int], bytes]  # Waits, then gives at most that many bytes; none at the end.
Writer = Callable[[bytes], object]  # May wait, for back pressure.
Ending = Literal["exit", "trap", "memory", "stack", "invalid"]

LIBRARY = "/python"  # where Python finds its standard library, read-only


class BuildError(Exception):
    """Python could not be built or its cache can't be trusted; the message says what to do."""


@dataclass(frozen=True)
class Limits:
    memory: int | None = 256 << 20  # all memories and tables together


@dataclass(frozen=True)
class Preopen:
    host: str
    guest: str
    writable: bool = False


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]  # For Python, the script's path comes first.
    stdout: Writer
    stderr: Writer
    stdin: bytes | Reader = b""
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = "/"  # For a command, one of the preopens.
    preopens: Sequence[Preopen] = ()
    on_start: Callable[[], object] = lambda: None  # It is compiled, and none of it has run.
    # The rest is for Python alone.
    source: bytes = b""
    prelude: str = ""
    tools: Callable[[bytes], bytes] | None = None  # a request to the gate, and its answer
    requests: Reader | None = None  # the side channel of a job that runs cells
    answers: Writer | None = None


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    status: int  # as a shell would give it
    message: str = ""  # It may quote the module, so it is hostile.
