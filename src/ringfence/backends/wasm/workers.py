"""The caller's handles on the worker processes that run wasm jobs, and the pool of idle ones.

Each job gets a new wasmtime store, so a worker whose job ended by itself can take another box's.
A worker exits as soon as its channel closes: that is how it is killed, and how it ends with the
caller.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator

from ringfence import notices, state
from ringfence.backends.wasm import installation
from ringfence.backends.wasm.runtime import build
from ringfence.backends.wasm.runtime.terms import BuildError
from ringfence.errors import SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.linux import passing
from ringfence.platform import CAN_FORK_WASMTIME, NO_SIGNAL, processes
from ringfence.platform.portable import after_fork

MAX_IDLE = 16
START_TIME = 50.0
_EXIT_TIME = 10.0

_open: weakref.WeakSet[Worker] = weakref.WeakSet()


class Worker:
    """The caller's end of a worker, or of the fork server that workers come from."""

    def __init__(self, channel: socket.socket, process: processes.Process | None = None) -> None:
        self.channel, self._process = channel, process
        self.pid = 0
        self._decoder = wire.Decoder(wire.MAX_SPEC)
        self._sending = threading.Lock()
        _open.add(self)

    def await_ready(self) -> None:
        if self.pid:
            return
        self.channel.settimeout(START_TIME)
        frames: list[tuple[int, int, bytes]] | None = []
        while frames == []:
            frames = self.receive()
        self.channel.settimeout(None)
        kind, number, said = frames[0] if frames else (wire.FAILED, 0, b"it ended, or hung")
        if kind != wire.READY:
            self.close()
            raise SandboxError(f"a wasm worker did not start: {said.decode(errors='replace')}")
        self.pid = number

    @property
    def is_alive(self) -> bool:
        """Ask only while it is idle."""
        self.channel.setblocking(False)
        try:
            return bool(self.channel.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            self.channel.setblocking(True)

    def send(self, frames: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` finds that it has gone.
            self.channel.sendall(frames, NO_SIGNAL)

    def receive(self) -> list[tuple[int, int, bytes]] | None:
        """None once it has gone."""
        try:
            data = self.channel.recv(max(self._decoder.read_size, 1 << 16))
        except OSError:
            return None
        return list(self._decoder.feed(data)) if data else None

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill it, and wait until it has gone."""
        self.kill()
        with contextlib.suppress(OSError), self.channel:
            self.channel.settimeout(_EXIT_TIME)
            while self.channel.recv(1 << 16):
                pass
        if self._process:
            processes.end(self._process, _EXIT_TIME)

    def forget(self) -> None:
        self.channel.close()
        if self._process:
            processes.forget(self._process)

    def nameless_files(self) -> Iterator[os.stat_result]:
        return processes.nameless_files(self.pid)


class WorkerPool:
    """The workers that share one cache of compiled code."""

    def __init__(self) -> None:
        self._python = ""  # where the build is that its workers have loaded
        self._idle: list[Worker] = []
        self._fork_server: Worker | None = None
        self._guard, self._starting, self._building = (threading.Lock() for _ in range(3))

    @property
    def has_python(self) -> bool:
        return os.path.isdir(self._python)

    def warm(self) -> None:
        """Wait until a job can start without delay."""
        if not (CAN_FORK_WASMTIME and self._fork_server):
            self.give(self.take())

    def provide_python(self) -> None:
        """Build Python for wasm unless this host has it. That takes about a minute."""
        with self._building:
            if self.has_python:
                return
            try:
                if not build.is_built(folder := installation.cache()):
                    notices.announce("building Python for wasm, once; it takes about a minute")
                    build.build(folder)
            except BuildError as error:
                raise Unavailable(f"isolation: {error}") from None
            self.clear()
            self.give(self.take())

    def take(self) -> Worker:
        while True:
            with self._guard:
                worker = self._idle.pop() if self._idle else None
            if worker is None or worker.is_alive:
                break
            worker.close()
        worker = worker or self._start()
        if not CAN_FORK_WASMTIME and not self._idle:
            self.give(self._start())  # They start slowly, which no job should wait for.
        worker.await_ready()
        return worker

    def give(self, worker: Worker) -> None:
        with self._guard:
            if len(self._idle) < MAX_IDLE:
                return self._idle.append(worker)
        worker.close()

    def clear(self, *, keep_fork_server: bool = False) -> None:
        with self._guard:
            leaving, self._idle = self._idle, []
        if not keep_fork_server:
            with self._starting:
                leaving += [self._fork_server] if self._fork_server else []
                self._fork_server, self._python = None, ""
        for worker in leaving:
            worker.kill()
        for worker in leaving:
            worker.close()

    def _start(self) -> Worker:
        if not CAN_FORK_WASMTIME:
            return self._launch("worker")
        with self._starting:
            if self._fork_server and not self._fork_server.is_alive:
                self._fork_server.close()
                self._fork_server = None
            if self._fork_server is None:
                server = self._launch("template")
                server.await_ready()
                self._fork_server = server
            ours, theirs = socket.socketpair()
            worker = Worker(ours)
            with theirs:
                try:
                    passing.send_fds(self._fork_server.channel, b".", [theirs.fileno()])
                except OSError:
                    ours.close()
                    raise
            return worker

    def _launch(self, role: str) -> Worker:
        folder = installation.cache()
        try:
            self._python = build.cache(folder).find(build.key()) or ""
        except BuildError as error:
            raise Unavailable(f"isolation: {error}") from None
        command = installation.command(role + "+python" * self.has_python, folder)
        return Worker(*processes.start(command, installation.variables()))


_pools: dict[str, WorkerPool] = {}
_holders: set[object] = set()
_guard = threading.Lock()


def pool() -> WorkerPool:
    root = state.state_root()
    return _pools.get(root) or _pools.setdefault(root, WorkerPool())


def hold(holder: object) -> None:
    """Idle workers are kept until every holder has let go, and the fork server until exit."""
    with _guard:
        _holders.add(holder)


def let_go(holder: object) -> None:
    with _guard:
        _holders.discard(holder)
        for each in () if _holders else list(_pools.values()):
            each.clear(keep_fork_server=each is pool())


@atexit.register
def _clear_all() -> None:
    for each in list(_pools.values()):
        each.clear()


def _forget_in_child() -> None:
    global _guard
    _guard = threading.Lock()
    for worker in list(_open):
        worker.forget()
    _pools.clear()
    _holders.clear()


after_fork(_forget_in_child)
