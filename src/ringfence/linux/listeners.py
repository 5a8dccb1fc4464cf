"""Opens the sockets that catch all traffic leaving a sandbox's network namespace.

This runs inside the namespace. The descriptors go to the host, whose resolver and proxy use
them.
"""

from __future__ import annotations

import _socket as socket
import ctypes
import fcntl
import os
import struct
from collections.abc import Sequence

from ringfence.linux import RESOLVER

FIRST_FREE_PORT = 1024
_BACKLOG = 256
_SIOCSIFFLAGS = 0x8914
_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x1 | 0x8 | 0x40)
_SO_ATTACH_FILTER = 26
_IP_FREEBIND = 15
_NEW_ADDRESS, _NEW_ROUTE = 20, 24


def open_all(mode: str, ports: Sequence[int], local_ports: Sequence[int]) -> list[int]:
    """The sockets of a network namespace that we own: the resolver's, then any for the proxy."""
    return [open_resolver(), *(open_listeners(ports, local_ports) if mode == "proxy" else [])]


def open_unprivileged(ports: Sequence[int], local_ports: Sequence[int]) -> list[int]:
    """As `open_all`, with no capability. No look-up arrives, and only localhost has listeners."""
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 0))
    free = [port for port in (*ports, *local_ports) if port >= FIRST_FREE_PORT]
    return [resolver.detach(), *_listen(_at_localhost(free))]


def open_emulated(mode: str, ports: Sequence[int], local_ports: Sequence[int]) -> list[int]:
    """As `open_all`, on gVisor, whose loopback is up and answers for all of its subnets."""
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))
    if mode != "proxy":
        return [resolver.detach()]
    _add_address(RESOLVER, prefix=0)
    everywhere = [(socket.AF_INET6, "::", port) for port in ports]
    return [resolver.detach(), *_listen([*everywhere, *_at_localhost(local_ports)])]


def open_unrouted(ports: Sequence[int], local_ports: Sequence[int]) -> list[int]:
    """As `open_all`, where any port is free but no route can be added. Only loopback works."""
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))
    everywhere = [(socket.AF_INET, "0.0.0.0", port) for port in ports]
    return [resolver.detach(), *_listen(everywhere + _at_localhost(local_ports))]


def open_resolver() -> int:
    """Bring loopback up, and return the socket that look-ups go to."""
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    fcntl.ioctl(resolver.fileno(), _SIOCSIFFLAGS, _LOOPBACK_UP)
    resolver.bind((RESOLVER, 53))
    return resolver.detach()


def open_local(path: str) -> int:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(_BACKLOG)
    return listener.detach()


def open_listeners(ports: Sequence[int], local_ports: Sequence[int]) -> list[int]:
    """Listen on `ports` at every address there is, and on `local_ports` at localhost."""
    families = _families()
    # With only 127.0.0.1, glibc takes IPv4 to be off, and some look-ups fail unasked.
    _add_address(RESOLVER)
    fds = []
    for family in families:
        _route_all_to_loopback(family)
        fds.append(_watch_resets(family))
    everywhere = (families[-1], "::" if len(families) > 1 else "0.0.0.0")
    return fds + _listen([*((*everywhere, port) for port in ports), *_at_localhost(local_ports)])


def _families() -> list[int]:
    return [socket.AF_INET, *[socket.AF_INET6] * os.path.exists("/proc/net/if_inet6")]


def _at_localhost(ports: Sequence[int]) -> list[tuple[int, str, int]]:
    local = zip(_families(), ("127.0.0.1", "::1"))  # noqa: B905
    return [(family, address, port) for family, address in local for port in ports]


def _listen(places: list[tuple[int, str, int]]) -> list[int]:
    fds = []
    for family, address, port in places:
        listener = socket.socket(family)
        listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        listener.bind((address, port))
        listener.listen(_BACKLOG)
        fds.append(listener.detach())
    return fds


def _route_all_to_loopback(family: int) -> None:
    """`ip route add local default dev lo`."""
    route = struct.pack("8BI", family, 0, 0, 0, 255, 3, 254, 2, 0) + struct.pack("HHI", 8, 4, 1)
    try:
        _configure(_NEW_ROUTE, route)
    except OSError:
        if family == socket.AF_INET:  # A host may have IPv6 turned off.
            raise


def _add_address(address: str, prefix: int = 8) -> None:
    """`ip address add ADDRESS/PREFIX dev lo`."""
    attribute = struct.pack("HH", 8, 2) + socket.inet_aton(address)
    _configure(_NEW_ADDRESS, struct.pack("4BI", socket.AF_INET, prefix, 0, 254, 1) + attribute)


def _configure(kind: int, body: bytes) -> None:
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    netlink.send(struct.pack("IHHII", 16 + len(body), kind, 0x605, 1, 0) + body)
    (problem,) = struct.unpack_from("i", netlink.recv(256), 16)
    netlink.close()
    if problem:
        raise OSError(-problem, f"setting up loopback: {os.strerror(-problem)}")


def _watch_resets(family: int) -> int:
    """A socket that gets only the kernel's answers to connections that nothing listens for."""
    header = (0xB1, 0, 0, 0) if family == socket.AF_INET else (0x01, 0, 0, 0)  # X = its length
    steps = [
        header,
        (0x50, 0, 0, 13),  # the flags
        (0x15, 0, 3, 0x14),  # are RST and ACK
        (0x40, 0, 0, 4),  # the sequence number
        (0x15, 0, 1, 0),  # is 0
        (0x06, 0, 0, 128),
        (0x06, 0, 0, 0),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    watcher = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)
    address = ctypes.addressof(program)
    watcher.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), address))
    return watcher.detach()
