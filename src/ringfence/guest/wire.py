"""The protocol between the host and the guest. There is no I/O here.

A frame is a length, a kind, a job number and a payload. Job specs from the host are marshalled, as
the guest trusts the host. What comes back is bytes or fixed structures, and is never trusted.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

HEADER = struct.Struct("<IBI")
NUMBER = struct.Struct("<I")
SIZE = struct.Struct("<HH")
# Wait status; CPU seconds of this job, and of others meanwhile (-1: there were none); the largest
# resident size; bytes that the sandbox's exited processes wrote to disk; how many processes and
# threads were started in the job's time; bytes that exited processes passed to `write`, tmpfs
# included. The last two are counted only after a failure.
ENDING = struct.Struct("<iddQQIQ")

MAX_SPEC = 64 << 20
MAX_REPLY = 1 << 20
MARSHAL_VERSION = 2  # The last that interns nothing, which would cost a fork page faults.

# A side may have this many bytes of a job's stream unacknowledged.
WINDOW = 4 << 20
# What is in a job's pipes when it ends is sent whatever the window says.
OVERDRAFT = 4 * MAX_REPLY

# From the host.
START, INPUT, END_INPUT, SIGNAL, KILL, RESIZE, MEASURE = range(1, 8)
# From the host, for the whole sandbox. KILL_LARGEST kills the job with the most threads.
PAUSE, RESUME, KILL_ALL, KILL_LARGEST = range(8, 12)
# From the host, for a REPL. A request includes all the processes that it starts.
# INTERRUPT carries the signal for a command in the foreground of the job's terminal.
BEGIN_REQUEST, INTERRUPT, KILL_REQUEST = range(12, 15)
# From either side: this many bytes were consumed.
CREDIT = 32
# From the guest.
READY, FAILED, STDOUT, STDERR, SIDE, INPUT_CLOSED, EXIT, MEASURED, NOTE = range(64, 73)
# From the guest, if the job's spec asks: the number of the job's process, as the sandbox sees it.
STARTED = 73
# From either side, for `guest.tunnel`; the number is a connection's or a look-up's. CONNECT has
# the address and port, or nothing for tools, and with no number reports one that was refused.
# An empty CARRY ends one direction.
TUNNELED = CONNECT, CARRY, CARRIED, ABORT, LOOK_UP = range(96, 101)
# Between a back end and its guest's `Setup.reporter`, which alone know the payload.
REPORT = 112

# A job with a side channel reads requests from one of these and answers on the other.
SIDE_IN, SIDE_OUT = 10, 11


class ProtocolError(Exception):
    """The other side sent something that the protocol doesn't allow."""


def frame(kind: int, job: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload), kind, job) + payload


class Decoder:
    """Turns bytes, split anywhere, into frames of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._held = 0
        self._needed = HEADER.size

    @property
    def read_size(self) -> int:
        """How much to read next. A big buffer costs the allocator a mapping, so most are small."""
        return max(1 << 16, self._needed - self._held)

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        self._parts.append(data)
        self._held += len(data)
        if self._held < self._needed:
            return
        data, start = b"".join(self._parts), 0
        while True:
            self._needed = HEADER.size
            if len(data) - start < HEADER.size:
                break
            length, kind, job = HEADER.unpack_from(data, start)
            if length > self._limit:
                raise ProtocolError(f"a frame of {length} bytes, above the limit of {self._limit}")
            self._needed += length
            if len(data) - start < self._needed:
                break
            yield kind, job, data[start + HEADER.size : start + self._needed]
            start += self._needed
        self._held = len(data) - start
        self._parts = [data[start:]] if self._held else []
