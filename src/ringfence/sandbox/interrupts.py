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

from ringfence import portable

GRACE = 1.0  # seconds that it is kept at most, in a callback or other work that doesn't wait


class _State(threading.local):
    """Only the main thread's is ever set."""

    keeping = struck = False
    due: list[bool] | None = None  # Whoever empties it raises, so that only one does.


_state = _State()


def keep() -> bool:
    """Begin, if it applies here. If it returns true, call `end`."""
    # Ours is still there if a second press cut `end` short.
    if _signal.getsignal(_signal.SIGINT) not in (_signal.default_int_handler, _on_interrupt):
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
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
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


def _on_interrupt(*_: object) -> None:
    is_first, _state.struck = not _state.struck, True
    if not (_state.keeping and is_first):
        _take(_state.due)
        raise KeyboardInterrupt
    _state.due = [True]
    # Unlike `threading`, this takes no lock that the interrupted code may hold.
    _thread.start_new_thread(_insist, (_state.due, _thread.get_ident()))


def _insist(due: list[bool], thread: int) -> None:
    time.sleep(GRACE)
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
