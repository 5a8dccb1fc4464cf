"""The proxy against direct loopback, and what a network adds to a sandbox's start."""

import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import ringfence
from benchmarks.timing import Row, paced, sustained
from ringfence import Sandbox

NAME = "bench.example.com"
MEBIBYTES = 256
REQUESTS = 200
# The same client runs on both sides, in a sandbox, so that only the way to the server differs.
CLIENT = f"""
import http.client, socket

def download():
    room, size = bytearray(2**20), 0
    with socket.create_connection(server) as connection:
        connection.sendall(b"\\0")
        while got := connection.recv_into(room):
            size += got
    assert size == {MEBIBYTES} << 20

def requests():
    for _ in range({REQUESTS}):
        connection = http.client.HTTPConnection(*server)
        connection.request("GET", "/", headers={{"Host": "{NAME}"}})
        assert connection.getresponse().read() == b"hello"
        connection.close()
"""


def rows() -> Iterator[Row]:
    # First, while this process has no proxy: that is the life of a caller with no network.
    before = paced({"before any network": _start})

    with _server() as port:
        allowed = {"allow_hosts": [f"{NAME}:{port}"], "pin_hosts": {NAME: "127.0.0.1"}}
        with Sandbox(**allowed) as proxied, Sandbox(host_network=True) as direct:
            for box, host in ((proxied, NAME), (direct, "127.0.0.1")):
                box.run_cell(f"{CLIENT}\nserver = socket.gethostbyname({host!r}), {port}").check()
            # Half the throughput is twice the time, and so is one more request's time for each.
            for title, cell in (
                (f"a tunnel, {MEBIBYTES} MiB", "download()"),
                (f"{REQUESTS} requests, each on a new connection", "requests()"),
            ):
                contenders = {
                    "ringfence": partial(_cell, proxied, cell),
                    "direct loopback": partial(_cell, direct, cell),
                }
                yield Row(title, paced(contenders, rounds=10), target=2.0)

        starts = {"an allowlist": partial(_start, **allowed), "no network": _start}
        yield Row("start with an allowlist, sustained", sustained(starts), target=1.5)
        yield Row("start with an allowlist, paced", paced(starts), target=1.5)

    # These two can't take turns, so the target leaves room for drift.
    after = paced({"beside a running proxy": _start})
    yield Row("start with no network, paced", after + before, target=1.1)


def _start(**fields: object) -> None:
    ringfence.run(["true"], **fields).check()


def _cell(box: Sandbox, code: str) -> None:
    box.run_cell(code).check()


@contextmanager
def _server() -> Iterator[int]:
    """In a process of its own, so that it doesn't share this one's interpreter lock."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=[listener])
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket) -> None:
    block = bytes(2**20)
    while True:
        with listener.accept()[0] as peer:
            if peer.recv(2**16) == b"\0":
                for _ in range(MEBIBYTES):
                    peer.sendall(block)
            else:
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
