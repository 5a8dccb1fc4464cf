"""Connections in frames: the host holds only so many, so much of each, and leaves nothing open.

No proxy runs, so an address in the input is never dialled.
"""

import contextlib
import os

from fuzz import shapes
from ringfence import loop
from ringfence.backends import scratch
from ringfence.guest import tunnel, wire
from ringfence.sandbox.tunnel import Tunnel


def seeds() -> list[bytes]:
    connect, carry, carried, abort, look_up = range(5)
    talk = [(carry, 1, b"hello"), (carried, 1, bytes(4)), (carry, 1, b""), (abort, 1, b"")]
    return [
        shapes.join((connect, 1, bytes([127, 0, 0, 1, 0, 80])), *talk, (look_up, 2, b"query")),
        shapes.join((connect, 1, b""), *talk, (connect, 0, bytes(18))),
    ]


def check(data: bytes) -> None:
    sent = []
    with loop.lock:
        loop.poll_briefly()  # These two open descriptors that stay.
        scratch.parent()
        before = set(os.listdir("/proc/self/fd"))
        host = Tunnel(frozenset(("resolver", "proxy", "tools")), lambda *frame: sent.append(frame))
        try:
            with contextlib.suppress(wire.ProtocolError):
                for count, (kind, number, payload) in enumerate(shapes.steps(data), 1):
                    host.obey(wire.TUNNELED[kind % len(wire.TUNNELED)], number, payload)
                    connections = host._connections
                    assert len(connections.by_fd) == len(connections.by_number) <= count
                    for each in connections.by_fd.values():
                        assert len(each.unwritten) <= tunnel.WINDOW >= each.credit
                    assert len(sent) <= count
        finally:
            host.stop()
            host.close()
        assert len(os.listdir("/proc/self/fd")) <= len(before)
