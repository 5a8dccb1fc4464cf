"""Timing that is fair to every contender: they take turns, so noise falls on all alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Contenders = Mapping[str, Callable[[], object]]

PAUSE = 0.02  # Between paced calls; far shorter than a model takes to answer.
SETTLE = 0.05  # After a turn, so that its background work isn't billed to the next contender.


class Skipped(Exception):
    """A group can't be measured here; the message says what it needs."""


class Unit(NamedTuple):
    """How figures are shown. `scale` converts them from seconds, bytes or cores."""

    name: str
    scale: float


MS, MIB, KIB = Unit("ms", 1000), Unit("MiB", 2**-20), Unit("KiB", 2**-10)
CORE_SHARE = Unit("% of a core", 100)
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Timing:
    """One contender's seconds, or what else its row measures. `score` is the one that counts."""

    name: str
    score: float
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        return sorted(self.samples)[math.ceil(0.99 * len(self.samples)) - 1]


@dataclass(frozen=True)
class Row:
    """ringfence, which is the first timing, against the best of the others.

    With no others, `target` is an amount in `unit`, and not a ratio.
    """

    title: str
    timings: list[Timing]
    target: float | None  # None for a row that is only there to inform.
    unit: Unit = MS

    @property
    def rival(self) -> Timing | None:
        return min(self.timings[1:], key=lambda timing: timing.score, default=None)

    @property
    def figure(self) -> float:
        """What is held against the target."""
        score = self.timings[0].score
        return score / self.rival.score if self.rival else score * self.unit.scale

    @property
    def met(self) -> bool:
        return self.target is None or self.figure <= self.target


def sustained(
    contenders: Contenders, *, rounds: int = 3, seconds: float = 0.4, lead_in: float = 0.2
) -> list[Timing]:
    """Call back to back; the score is the total time over the count.

    A turn opens with untimed calls that use up whatever was prepared while the others ran.
    The timed calls then start with as much refill and teardown owing as they end with.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(contenders, rounds):
        _repeat(contenders[name], lead_in)
        samples[name] += _repeat(contenders[name], seconds)
        time.sleep(SETTLE)
    return [Timing(name, statistics.fmean(times), times) for name, times in samples.items()]


def paced(contenders: Contenders, *, rounds: int = 100) -> list[Timing]:
    """Call with a pause before each call; the score is the median."""
    for call in contenders.values():
        call()  # The first call pays for imports and cold caches.
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(contenders, rounds):
        time.sleep(PAUSE)
        start = time.perf_counter()
        contenders[name]()
        samples[name].append(time.perf_counter() - start)
    return [Timing(name, statistics.median(times), times) for name, times in samples.items()]


def _turns(contenders: Contenders, rounds: int) -> Iterator[str]:
    """Name the contenders in an order that rotates each round."""
    names = list(contenders)
    for index in range(rounds):
        first = index % len(names)
        yield from names[first:] + names[:first]


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    times = []
    last = time.perf_counter()
    end = last + seconds
    while last < end:
        call()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return times
