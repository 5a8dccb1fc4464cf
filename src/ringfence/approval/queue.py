"""Holds a request until a person answers it with `ringfence approve`."""

import atexit
import json
import logging
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from ringfence.approval import sockets
from ringfence.errors import PolicyError, RingfenceError
from ringfence.events import Request
from ringfence.policy.kinds import TIME

_MOST_WAITING = 64
_MOST_WATCHERS = 64

_log = logging.getLogger("ringfence")


class Queue:
    """An approver whose requests a person answers from another terminal.

    No answer within `timeout` is a no. The default is under a sandbox's own wait of 5 minutes.
    """

    def __init__(self, timeout: float | str = 280) -> None:
        try:
            seconds: float | None = TIME.parse(timeout, "")
        except PolicyError:
            seconds = None
        if seconds is None:
            raise PolicyError(f'timeout: {timeout!r} is no time to wait; write it like 60 or "2m"')
        self.timeout = seconds

    def __call__(self, request: Request) -> bool:
        try:
            return self._ask(request)
        except (OSError, ValueError, RecursionError, RingfenceError) as error:
            _log.warning("a request could not be queued, and is refused: %s", error)
            return False

    def _ask(self, request: Request) -> bool:
        deadline, now = time.monotonic() + self.timeout, time.time()
        document = {
            "version": sockets.VERSION,
            "nonce": os.urandom(16).hex(),
            "pid": os.getpid(),
            "asked": now,
            "expires": now + self.timeout,
            "kind": request.kind,
            "target": request.target,
            "details": {str(name): _plain(value) for name, value in request.details.items()},
        }
        if len(sockets.encode(document)) > sockets.LARGEST:
            raise ValueError("it is over 1 MiB, too long to show whole")
        if len(sockets.live_ids()) >= _MOST_WAITING:
            raise ValueError(f"{_MOST_WAITING} are waiting already")
        id = sockets.identify(document)
        path = sockets.path_of(id)

        def withdraw() -> None:
            with suppress(OSError):
                if os.getpid() == document["pid"]:  # A fork's exit is not the asker's.
                    os.unlink(path)

        with sockets.listen(id) as listener:
            atexit.register(withdraw)  # This may be a daemon thread, which is never unwound.
            try:
                return _serve(listener, id, document, deadline)
            finally:
                withdraw()
                atexit.unregister(withdraw)


def _serve(listener: socket.socket, id: str, document: dict[str, Any], deadline: float) -> bool:
    watchers = 0
    with ExitStack() as held:
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            try:
                peer = listener.accept()[0]
            except TimeoutError:
                break
            # A peer that stalls or talks nonsense has not answered.
            with peer, suppress(OSError, ValueError):
                peer.settimeout(min(left, sockets.PATIENCE))
                message = sockets.receive(peer)
                if "answer" not in message:
                    peer.sendall(sockets.encode(document))
                    if message.get("watch") and watchers < _MOST_WATCHERS:
                        watchers += 1
                        held.enter_context(peer.dup())  # Its closing ends the watcher's wait.
                elif message.get("id") == id and time.monotonic() < deadline:
                    peer.sendall(sockets.encode({"version": sockets.VERSION}))
                    return message["answer"] is True
    return False


def _plain(value: object) -> object:
    """The value if JSON carries it unchanged, or else its text."""
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(value, allow_nan=False)) == value:
            return value
    return str(value)
