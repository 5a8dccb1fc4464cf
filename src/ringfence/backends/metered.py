"""A box that leaves its measuring to a meter, on any platform."""

from typing import Protocol

from ringfence.backends.base import Box, Sample
from ringfence.errors import SandboxError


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
