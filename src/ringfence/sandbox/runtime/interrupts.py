"""Ctrl-C in a synchronous call, kept until the call next waits.

Python raises KeyboardInterrupt between any two steps, such as making a box and noting it down.
Every operation can be cancelled where it waits, so that is where it is raised instead. A program
that handles SIGINT itself is left alone.
"""

from __future__ import annotations

import _signal  # `signal` costs ten times as much, in enums.
import _thread
import threading
import time
from collections.abc import Callable
from types import FrameType

from ringfence.platform import portable

GRACE = 1.0  # seconds that it is kept at most, in a callback or other work that doesn't wait
_MOMENT = 0.001


class _State(threading.local):
    """Only the main thread's is ever set."""

    keeping = struck = False
    due: list[bool] | None = None  # Whoever empties it raises, so that only one does.


_state = _State()
_at_rest: Callable[[int, FrameType | None], object] = _signal.default_int_handler


def spare_imports() -> None:
    """For our own command, which also imports between calls: keep Ctrl-C out of importlib."""
    global _at_rest
    if _signal.getsignal(_signal.SIGINT) is _at_rest:
        _at_rest = _interrupt
        _signal.signal(_signal.SIGINT, _interrupt)


def keep() -> bool:
    """Begin, if it applies here. If it returns true, call `end`."""
    # Ours is still there if a second press cut `end` short.
    if _signal.getsignal(_signal.SIGINT) not in (_at_rest, _on_interrupt):
        return False
    if portable.WINDOWS or threading.current_thread() is not threading.main_thread():
        return False
    _state.struck, _state.keeping = False, True
    try:
        _signal.signal(_signal.SIGINT, _on_interrupt)
    except ValueError:  # This isn't the main interpreter.
        return False
    return True


def end() -> None:
    if _signal.getsignal(_signal.SIGINT) is _on_interrupt:  # A callback may have set its own.
        _signal.signal(_signal.SIGINT, _at_rest)
    _state.keeping = False
    _raise_if_due()


def wait(latch: _thread.LockType) -> None:
    """Acquire it, and be open to Ctrl-C meanwhile."""
    keeping = _state.keeping
    try:
        _state.keeping = False
        _raise_if_due()
        while not latch.acquire(True, portable.LONGEST_WAIT):
            pass
    finally:
        _state.keeping = keeping


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Raised in there, it can be swallowed with the import lock held, which hangs other threads.
    if not (frame and frame.f_code.co_filename.startswith("<frozen importlib.")):
        raise KeyboardInterrupt
    _thread.start_new_thread(_insist, ([True], _thread.get_ident(), _MOMENT))


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    is_first, _state.struck = not _state.struck, True
    if not (_state.keeping and is_first):
        _take(_state.due)
        return _interrupt(number, frame)
    _state.due = [True]
    # Unlike `threading`, this takes no lock that the interrupted code may hold.
    _thread.start_new_thread(_insist, (_state.due, _thread.get_ident(), GRACE))


def _insist(due: list[bool], thread: int, delay: float) -> None:
    time.sleep(delay)
    if _take(due):
        _signal.pthread_kill(thread, _signal.SIGINT)


def _raise_if_due() -> None:
    if _state.due and _take(_state.due):
        raise KeyboardInterrupt


def _take(due: list[bool] | None) -> bool:
    try:
        return due is not None and due.pop()
    except IndexError:
        return False
