"""Carries look-ups, which come by TCP since the sandbox has no UDP, to the host's resolver."""

from __future__ import annotations

import _socket as socket
import contextlib
import os
from typing import Callable  # noqa: UP035

from ringfence.guest.supervisor import endpoints

MAX_CLIENTS = 128
_MOST_WAITING = 1024
_MOST_QUERY = 2048


class Lookups:
    def __init__(
        self, address: bytes, watch: Callable[[int, Callable[[int], None] | None], None]
    ) -> None:
        """`watch` sets, or with None removes, what is called when a descriptor can be read."""
        self._watch = watch
        self._ours, self.resolver = ends = [
            endpoints.make(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) for _ in "ab"
        ]
        for end in ends:
            endpoints.bind(end, endpoints.pack(address, 0))
        # Connected to each other, they hear nobody else.
        endpoints.connect(self._ours, endpoints.name(self.resolver))
        endpoints.connect(self.resolver, endpoints.name(self._ours))
        self._unread: dict[int, bytes] = {}
        self._waiting: dict[bytes, int] = {}  # by the query's id
        watch(self._ours, self._reply)

    def adopt(self, client: int) -> None:
        if len(self._unread) >= MAX_CLIENTS:
            self._drop(next(iter(self._unread)))
        self._unread[client] = b""
        self._watch(client, self._ask)

    def _ask(self, client: int) -> None:
        try:
            more = os.read(client, _MOST_QUERY)
            data = self._unread[client] + more
            while len(data) >= (end := 2 + int.from_bytes(data[:2], "big")):
                self._waiting[data[2:4]] = client
                os.write(self._ours, data[2:end])
                data = data[end:]
        except OSError:
            return self._drop(client)
        self._unread[client] = data
        if not more or len(data) > _MOST_QUERY or len(self._waiting) > _MOST_WAITING:
            self._drop(client)

    def _reply(self, ours: int) -> None:
        try:
            reply = os.read(ours, 65535)
        except OSError:  # The host has stopped answering.
            for client in list(self._unread):
                self._drop(client)
            return
        if (client := self._waiting.pop(reply[:2], -1)) >= 0:
            with contextlib.suppress(OSError):
                endpoints.send(client, len(reply).to_bytes(2, "big") + reply)

    def _drop(self, client: int) -> None:
        del self._unread[client]
        self._waiting = {key: each for key, each in self._waiting.items() if each != client}
        self._watch(client, None)
        os.close(client)
