"""Threads for work that blocks. They start when needed, end when idle, and never delay an exit."""

import queue
import sys
import threading
from collections.abc import Callable

from ringfence.platform import portable

_IDLE_TIME = 5.0


def guarded(callback: Callable[..., None], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:
        # A bug in one sandbox's handling must not leave all the others unwatched.
        sys.excepthook(*sys.exc_info())


class ThreadPool:
    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._reset()
        portable.after_fork(self._reset)

    def _reset(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._guard = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, callback: Callable[[], None]) -> None:
        with self._guard:
            if self._threads <= self._unfinished and self._threads < self._most:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._work.put(callback)

    def _serve(self) -> None:
        while True:
            try:
                guarded(self._work.get(timeout=_IDLE_TIME))
            except queue.Empty:
                with self._guard:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._guard:
                    self._unfinished -= 1
