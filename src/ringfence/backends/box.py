"""How the start of a box fails.

The descriptors by which the caller holds a box on its own machine.

A box that leaves its measuring to a meter, on any platform.
"""

import contextlib
import os
import select
from collections.abc import Iterator
from typing import Protocol

from ringfence.backends.base import Box, Sample
from ringfence.errors import SandboxError


@contextlib.contextmanager
def starting(*refusals: type[Exception]) -> Iterator[contextlib.ExitStack]:
    """Gives a stack that is unwound only on a failure.

    An `OSError`, or one of `refusals`, becomes a `SandboxError`.
    """
    expected: tuple[type[Exception], ...] = (OSError, *refusals)
    try:
        with contextlib.ExitStack() as undo:
            yield undo
            undo.pop_all()
    except expected as error:
        raise SandboxError(f"could not start a sandbox: {error}") from None


EXIT_TIME = 10  # seconds; only a process that is stuck in the kernel takes longer


def require_count(fds: list[int], sent: int) -> None:
    """With no room for them, the kernel closes those that come with READY."""
    if len(fds) < sent:
        raise SandboxError("out of file descriptors; raise `ulimit -n`")


def has_ended(pidfd: int, patience: float) -> bool:
    end = select.poll()
    end.register(pidfd, select.POLLIN)
    return bool(end.poll(patience * 1000))


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Meter(Protocol):
    """The methods of `Box` that measure."""

    def begin_run(self) -> None: ...
    def sample(self) -> Sample: ...
    def survey_due(self, *, final: bool) -> bool: ...
    def survey(self) -> None: ...


class MeteredBox(Box):
    """It has a meter from READY on."""

    _meter: Meter | None = None

    def sample(self) -> Sample:
        return self._meter.sample() if self._meter else Sample()

    def begin_run(self) -> None:
        try:
            if self._meter:
                self._meter.begin_run()
        except OSError as error:
            raise SandboxError(f"could not measure the sandbox: {error}") from None

    def survey_due(self, *, final: bool) -> bool:
        return self._meter is not None and self._meter.survey_due(final=final)

    def survey(self) -> None:
        if meter := self._meter:
            meter.survey()
