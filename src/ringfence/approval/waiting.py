"""The side of the queue that `ringfence approve` runs: lists the requests, and answers them."""

import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ringfence.approval import sockets
from ringfence.events import Request


@dataclass(frozen=True, slots=True)
class Waiting:
    """A request, with its asker's process id, and the Unix times of its start and end."""

    id: str
    request: Request
    pid: int
    asked: float
    expires: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.request.kind,
            "target": self.request.target,
            "details": self.request.details,
            "pid": self.pid,
            "asked": self.asked,
            "expires": self.expires,
        }


def all_waiting() -> list[Waiting]:
    """Oldest first."""
    return sorted(filter(None, map(find, sockets.live_ids())), key=lambda found: found.asked)


def find(id: str) -> Waiting | None:
    if re.fullmatch("[0-9a-f]{12}", id):
        with suppress(OSError, ValueError, KeyError), sockets.connect(id) as peer:
            return _fetch(peer, id, watch=False)
    return None


@contextmanager
def watch(waiting: Waiting) -> Iterator[int | None]:
    """A descriptor that turns readable when the request ends, or None if it has."""
    with ExitStack() as stack:
        descriptor = None
        with suppress(OSError, ValueError, KeyError):
            peer = stack.enter_context(sockets.connect(waiting.id))
            _fetch(peer, waiting.id, watch=True)
            descriptor = peer.fileno()
        yield descriptor


def answer(waiting: Waiting, yes: bool) -> bool:
    """Whether the asker took the answer."""
    with suppress(OSError, ValueError), sockets.connect(waiting.id) as peer:
        peer.sendall(sockets.encode({"version": sockets.VERSION, "id": waiting.id, "answer": yes}))
        sockets.receive(peer)
        return True
    return False


def _fetch(peer: socket.socket, id: str, watch: bool) -> Waiting:
    peer.sendall(sockets.encode({"version": sockets.VERSION, "watch": watch}))
    found = sockets.receive(peer)
    if sockets.identify(found) != id:
        raise ValueError("this is not the request that the id stands for")
    request = Request(found["kind"], found["target"], found["details"])
    return Waiting(id, request, found["pid"], found["asked"], found["expires"])
