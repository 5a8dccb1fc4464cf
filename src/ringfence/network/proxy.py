"""The proxy process. One serves all of a caller's sandboxes, and exits with that caller.

Its standard input is a socket. Each message on it hands over one sandbox: a control socket, a file
with the `ProxySettings`, and the sockets that listen inside the sandbox. A `Gateway` then serves
that sandbox until the control socket closes.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import marshal
import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ringfence.guest.descriptors import close_from
from ringfence.linux import calls, passing
from ringfence.network import dns, explicit
from ringfence.network.connection import Connection
from ringfence.network.dialer import Dialer
from ringfence.network.http import HEAD_TIME
from ringfence.network.messages import FromProxy, ProxySettings, ToProxy
from ringfence.network.rules import Host, Refused, Rules, Unlisted, spell
from ringfence.network.secrets import Secret
from ringfence.network.sniff import Malformed
from ringfence.network.streams import Stream, TokenBucket
from ringfence.platform import packets
from ringfence.policy.hosts import Address, is_localhost, parse_host
from ringfence.result import Denial

MAX_CONNECTIONS = 256
MAX_NAMES = 16_384
MAX_QUESTIONS = 256
RATE, BURST = 2000, 4000  # connections, look-ups and refusals: each second, and at once
_FIRST_SYNTHETIC = int(ipaddress.IPv4Address("127.128.0.1"))
_LOOKUP_THREADS = 64
_MAX_DESCRIPTORS = 253  # in one message, by the kernel
_MAC_OPEN_MAX = 10240  # macOS may report a hard limit that can't be set.


def main() -> None:
    close_from(3)
    os.chdir("/")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if sys.platform == "darwin":
        files = min(files, _MAC_OPEN_MAX)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # This process holds secrets.
    asyncio.run(_serve(socket.socket(fileno=0), caller=int(sys.argv[1])))


async def _serve(control: socket.socket, caller: int) -> None:
    loop = asyncio.get_running_loop()
    # asyncio runs `getaddrinfo` on its default executor, and accepts no other class for that.
    loop.set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
    loop.add_reader(control, _adopt, control)
    if sys.platform == "linux":
        loop.add_reader(calls.pidfd_open(caller), os._exit, 0)
        await loop.create_future()
    while os.getppid() == caller:
        await asyncio.sleep(1)
    os._exit(0)


def _adopt(control: socket.socket) -> None:
    message, fds, truncated = passing.receive_fds(control, 1, _MAX_DESCRIPTORS)
    if not message:
        os._exit(0)
    if truncated:
        for fd in fds:
            os.close(fd)
        return
    with open(fds[1], "rb") as file:
        settings, generation = marshal.load(file)
    listeners = [socket.socket(fileno=fd) for fd in fds[2:]]
    Gateway(packets.adopt(fds[0]), listeners, settings, generation)


class Gateway:
    """Serves one sandbox: answers its look-ups and accepts its connections, at a limited rate."""

    def __init__(
        self,
        control: socket.socket,
        sockets: list[socket.socket],
        settings: ProxySettings,
        generation: int,
    ) -> None:
        """`generation` counts the proxy processes that the caller has started."""
        self.rules = Rules(settings["allow"], settings["deny"], settings["pins"], settings["only"])
        self.secrets = [Secret(*row) for row in settings["secrets"]]
        self.authority = settings["authority"]
        rate = settings["bandwidth"]
        self._bandwidth = TokenBucket(rate, rate / 10) if rate else None
        self.dialer = Dialer(self.rules, settings["proxies"], settings["trust"], self._bandwidth)
        self._settings, self._generation = settings, generation
        self._control = control
        self._loop = asyncio.get_running_loop()
        self._addresses: dict[str, Address] = {}
        self._names: dict[Address, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._answers: dict[str, asyncio.Future[bool]] = {}
        self._activity = TokenBucket(RATE, BURST)
        self._paused: asyncio.TimerHandle | None = None
        self._handlers: dict[socket.socket, Callable[[socket.socket], None]] = {}
        by_type = {socket.SOCK_DGRAM: self._resolve, socket.SOCK_RAW: self._notice_reset}
        for each in sockets:
            each.setblocking(False)
            is_handed = each.family == socket.AF_UNIX and each.type != socket.SOCK_STREAM
            self._handlers[each] = (
                self._receive_connection if is_handed else by_type.get(each.type, self._accept)
            )
        control.setblocking(False)
        self._loop.add_reader(control, self._on_control)
        self._listen()

    def deny(self, denial: Denial) -> None:
        self._send(("denial", denial.kind, denial.target, denial.fix, denial.allow))

    def report(self, target: str, error: Exception) -> None:
        if isinstance(error, Refused):
            self.deny(error.denial)
        elif isinstance(error, Malformed):
            self.deny(Denial("network", target, f"no policy allows {error}; mend the client"))

    def connected(self, host: Host, port: int) -> None:
        if self._settings["reports_connections"]:
            self._send(("connection", str(host), port))

    def is_same(self, one: Host, other: Host) -> bool:
        both_local = is_localhost(one) and is_localhost(other)
        return both_local or (not isinstance(one, str) and self._names.get(one) == other)

    def _listen(self) -> None:
        self._paused = None
        for each in self._handlers:
            self._loop.add_reader(each, self._on_readable, each)

    def _on_readable(self, source: socket.socket) -> None:
        wait = self._activity.spend(1)
        try:
            self._handlers[source](source)
        except BlockingIOError:
            pass
        except OSError:
            wait = max(wait, 0.05)  # Out of descriptors, most likely.
        if wait and not self._paused:
            # The kernel's queues, which are bounded, take the rest of a flood.
            for each in self._handlers:
                self._loop.remove_reader(each)
            self._paused = self._loop.call_later(max(wait, 0.01), self._listen)

    def _resolve(self, server: socket.socket) -> None:
        packet, sender = server.recvfrom(dns.MAX_QUERY + 1)
        if not (query := dns.parse(packet)):
            return
        name = parse_host(query.name)
        reply = dns.answer(query, code=dns.NO_SUCH_NAME)
        if isinstance(name, str) and not name.endswith(".arpa"):
            try:
                self._check_name(name)
                reply = dns.answer(
                    query, self._synthetic_address(name).packed if query.kind == dns.A else b""
                )
            except Refused as refused:
                if query.kind == dns.A:
                    self.deny(refused.denial)
        server.sendto(reply, sender)

    def _check_name(self, name: str) -> None:
        try:
            self.rules.check_name(name)
        except Unlisted:
            if not self._settings["asks"]:
                raise

    def _synthetic_address(self, name: str) -> Address:
        """A loopback address that stands for `name` inside, to tell which name a client wants."""
        if name not in self._addresses:
            if len(self._addresses) >= MAX_NAMES:
                raise Refused(Denial("network", name, f"look up at most {MAX_NAMES} names"))
            # Each proxy process uses another range, so that an address that a client cached before
            # a restart doesn't lead to a different name.
            first = _FIRST_SYNTHETIC + self._generation % 256 * MAX_NAMES
            address = ipaddress.IPv4Address(first + len(self._addresses))
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def _host_at(self, text: str) -> Host:
        address = parse_host(text)
        assert address is not None and not isinstance(address, str)
        return "localhost" if is_localhost(address) else self._names.get(address, address)

    def _notice_reset(self, watcher: socket.socket) -> None:
        """Report a TCP reset: the sandbox tried a port that no rule names, so nothing listened."""
        packet, sender = watcher.recvfrom(128)
        start = (packet[0] & 15) * 4 if watcher.family == socket.AF_INET else 0
        if len(packet) >= start + 2:
            self._report_closed_port(sender[0], *struct.unpack_from("!H", packet, start))

    def _report_closed_port(self, address: str, port: int) -> None:
        if (host := self._host_at(address)) != "localhost":
            try:
                self.rules.check_target(host, port)
            except Refused as refused:
                self.deny(refused.denial)

    def _receive_connection(self, sender: socket.socket) -> None:
        """Take a connection and its destination from a back end that has no listeners inside."""
        message, fds, _ = passing.receive_fds(sender, 64, 1)
        connections = [socket.socket(fileno=fd) for fd in fds]
        if not message:
            raise ConnectionError("the sender is gone")
        address, port = str(ipaddress.ip_address(message[:-2])), int.from_bytes(message[-2:])
        if connections:
            self._begin(connections[0], address, port)
        else:
            self._report_closed_port(address, port)

    def _accept(self, listener: socket.socket) -> None:
        connection = listener.accept()[0]
        self._begin(connection, *connection.getsockname()[:2])

    def _begin(self, connection: socket.socket, address: str, port: int) -> None:
        client = Stream(connection, self._bandwidth)
        if len(self._tasks) >= MAX_CONNECTIONS:
            self.deny(Denial("network", "connections", f"keep at most {MAX_CONNECTIONS} open"))
            client.reset()
            return client.socket.close()
        task = self._loop.create_task(self._serve(client, address, port))
        self._tasks.add(task)
        task.add_done_callback(partial(self._served, client))

    def _served(self, client: Stream, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        client.socket.close()

    async def _serve(self, client: Stream, address: str, port: int) -> None:
        host, greeting = self._host_at(address), None
        try:
            if (host, port) == ("localhost", self._settings["explicit_port"]):
                async with asyncio.timeout(HEAD_TIME):
                    greeting = await explicit.greet(client, self._settings["login"])
                host = (
                    greeting.host
                    if isinstance(greeting.host, str)
                    else self._host_at(str(greeting.host))
                )
                port = greeting.port
            try:
                connection = await self._admit(client, host, port)
            except Refused as refused:
                if not greeting:
                    raise
                self.deny(refused.denial)
                return await greeting.refuse(refused)
            if greeting:
                await greeting.accept()
            await connection.serve()
        except (Refused, Malformed, OSError, ValueError) as error:
            self.report(spell(host, port), error)
            client.reset()

    async def _admit(self, client: Stream, host: Host, port: int) -> Connection:
        try:
            return Connection(self, client, host, port)
        except Unlisted:
            target = spell(host, port)
            if target not in self._answers:
                if not self._settings["asks"] or len(self._answers) >= MAX_QUESTIONS:
                    raise
                self._answers[target] = self._loop.create_future()
                if not self._send(("question", target)):
                    self._answers[target].set_result(False)
            if not await asyncio.shield(self._answers[target]):
                raise
        with contextlib.suppress(Unlisted):
            return Connection(self, client, host, port)  # Another connection has added it.
        self.rules.approve(host, port)
        return Connection(self, client, host, port)

    def _send(self, message: FromProxy) -> bool:
        try:
            return bool(self._control.send(marshal.dumps(message)))
        except OSError:  # A caller that is slow or gone must not block the proxy.
            return False

    def _on_control(self) -> None:
        try:
            message = self._control.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        if not message:
            return self._close()
        request: ToProxy = marshal.loads(message)
        if request[0] == "answer":
            self._answers[request[1]].set_result(request[2])
            return
        # A run has ended. Drain the sockets, so that its denials are sent before its result is
        # made.
        for source, handler in self._handlers.items():
            with contextlib.suppress(OSError):
                for _ in range(64):
                    handler(source)
        self._loop.call_soon(self._send, ("settled", request[1]))

    def _close(self) -> None:
        if self._paused:
            self._paused.cancel()
        for each in (self._control, *self._handlers):
            self._loop.remove_reader(each)
            each.close()
        for task in self._tasks:
            task.cancel()
