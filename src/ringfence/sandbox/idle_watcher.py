"""Keeps watch over the sandboxes in which nothing runs, with one timer for all of them.

Everything here is called with the loop's lock held.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ringfence.platform import portable
from ringfence.sandbox.runtime import loop
from ringfence.sandbox.runtime.threads import guarded

Wake = Callable[[], None]

_rounds: dict[float, dict[Wake, Callable[[], bool]]] = {}  # by the seconds between them


def keep(interval: float, has_moved: Callable[[], bool], wake: Wake) -> None:
    """Ask `has_moved` so often, and call `wake` the first time that it says yes."""
    if interval not in _rounds:
        _rounds[interval] = {}
        loop.later(interval, partial(_go_round, interval))
    _rounds[interval][wake] = has_moved


def drop(wake: Wake) -> None:
    for watched in _rounds.values():
        watched.pop(wake, None)


def _go_round(interval: float) -> None:
    watched = _rounds[interval]
    for wake in [wake for wake, has_moved in watched.items() if has_moved()]:
        if watched.pop(wake, None):
            guarded(wake)
    if watched:
        loop.later(interval, partial(_go_round, interval))
    else:
        del _rounds[interval]


portable.after_fork(_rounds.clear)
