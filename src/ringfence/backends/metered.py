"""A box that leaves its measuring to a meter, on any platform."""

from typing import Protocol

from ringfence.backends.base import Box, Sample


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
        if self._meter:
            self._meter.begin_run()

    def survey_due(self, *, final: bool) -> bool:
        return self._meter is not None and self._meter.survey_due(final=final)

    def survey(self) -> None:
        if meter := self._meter:
            meter.survey()
