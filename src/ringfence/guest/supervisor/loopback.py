"""TCP for a sandbox that shares the host's loopback: it reaches its own servers and the proxy.

Its servers get an address in 127.0.0.0/8 that is theirs alone, so two sandboxes can use one port,
and none can stand in for a service on 127.0.0.1. They take only connections that have its `TcpKey`.
"""

from __future__ import annotations

import _socket as socket
import errno
import os
import select
import sys

from ringfence.guest.supervisor import endpoints
from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.lookups import Lookups
from ringfence.guest.supervisor.tcp_key import TcpKey
from ringfence.linux.listeners import RESOLVER

_FIRST_OWN = 0x7F400000  # There are fewer pids than addresses from here to the proxy's stand-ins.
_NOBODYS = socket.inet_aton("127.63.255.254")
_RESOLVER = socket.inet_aton(RESOLVER), 53
_ANY, _LOCALHOST = bytes(4), socket.inet_aton("127.0.0.1")
_LISTENING = b"0A"
_PAIRING_TIME = 1000  # milliseconds


def own_address() -> bytes:
    return (_FIRST_OWN + os.getpid()).to_bytes(4, "big")


class Loopback:
    def __init__(
        self, lookups: Lookups, proxy: int | None, ports: list[int], local_ports: list[int]
    ) -> None:
        """`proxy` is sent each connection to `ports` anywhere, and to `local_ports` here."""
        self._lookups, self._proxy = lookups, proxy
        self._ports, self._local_ports = ports, local_ports
        self._own = own_address()
        self._served: set[int] = set()
        self._key = TcpKey()

    def bind(self, fd: int, address: bytes) -> None:
        host, port = endpoints.unpack(address)
        if host != _ANY and host[0] != 127:
            raise failure(errno.EADDRNOTAVAIL)
        endpoints.bind(fd, endpoints.pack(self._own, port))

    def claim(self, fd: int) -> None:
        """Before a socket listens. One that isn't bound would listen on every address."""
        if endpoints.unpack(endpoints.name(fd))[0] != self._own:
            endpoints.bind(fd, endpoints.pack(self._own, 0))
        self._key.require(fd)
        self._served.add(endpoints.unpack(endpoints.name(fd))[1])

    def connect_own(self, fd: int, port: int) -> int:
        """Begin to connect to the sandbox's own server. Returns an errno, or 0."""
        if not self._is_own(port):
            return errno.ECONNREFUSED
        self._key.present(fd)
        problem = endpoints.connect(fd, endpoints.pack(self._own, port))
        if problem == errno.EINPROGRESS:  # On loopback the outcome is nearly always known.
            problem = endpoints.connect(fd, endpoints.pack(self._own, port))
        # The kernel refuses no signed packet: a closed port is as silent as a full backlog.
        if problem == errno.EALREADY and not self._is_listening(port):
            self._served.discard(port)
        if not self._is_own(port):  # Or the host began to listen in between.
            endpoints.disconnect(fd)
            problem = errno.ECONNREFUSED
        if problem not in (0, errno.EALREADY, errno.EISCONN):
            self._key.withdraw(fd)
        return errno.EINPROGRESS if problem == errno.EALREADY else problem

    def _is_listening(self, port: int) -> bool:
        wanted = b"%08X:%04X" % (int.from_bytes(self._own, sys.byteorder), port)
        with open("/proc/self/net/tcp", "rb") as table:
            next(table)
            for line in table:
                _, local, _, state, _ = line.split(None, 4)
                if state != _LISTENING or local == wanted:  # Listeners come first.
                    return state == _LISTENING
        return False

    def _is_own(self, port: int) -> bool:
        """False too if the host listens there on every address, and so would take the call."""
        if port not in self._served:
            return False
        probe = endpoints.make(socket.AF_INET, socket.SOCK_STREAM)
        try:
            endpoints.share_address(probe)
            endpoints.bind(probe, endpoints.pack(_NOBODYS, port))
        except OSError:
            return False
        finally:
            os.close(probe)
        return True

    def connect(self, fd: int, address: bytes) -> int:
        """Returns an errno, or 0."""
        host, port = endpoints.unpack(address)
        is_here = host == _ANY or (host[0] == 127 and host[1] < 128)
        if (host, port) == _RESOLVER:
            self._lookups.adopt(self._pair(fd))
            return 0
        if is_here and self._is_own(port):
            return self.connect_own(fd, port)
        if self._proxy is None:
            return errno.ECONNREFUSED if host == _ANY or host[0] == 127 else errno.ENETUNREACH
        target = (_LOCALHOST if is_here else host) + port.to_bytes(2, "big")
        if port not in self._ports and not (is_here and port in self._local_ports):
            endpoints.send(self._proxy, target)  # to be reported
            return errno.ECONNREFUSED
        other_end = self._pair(fd)
        try:
            endpoints.send(self._proxy, target, other_end)
        finally:
            os.close(other_end)
        return 0

    def _pair(self, fd: int) -> int:
        """Connect `fd` to a new socket, by a listener that nobody else gets anything from."""
        door = endpoints.make(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            endpoints.bind(door, endpoints.pack(self._own, 0))
            endpoints.listen(door, 8)
            endpoints.connect(fd, endpoints.name(door))
            poll = select.poll()
            poll.register(door, select.POLLIN)
            while poll.poll(_PAIRING_TIME):
                other_end, peer = endpoints.accept(door)
                if peer == endpoints.name(fd):
                    endpoints.connect(fd, endpoints.name(door))  # It then knows it is connected.
                    return other_end
                os.close(other_end)
            endpoints.disconnect(fd)
            raise failure(errno.ECONNREFUSED)
        finally:
            os.close(door)
