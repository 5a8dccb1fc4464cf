"""The Unix sockets between a process that asks for approval and `ringfence approve`.

Each request has one socket, and each exchange is one JSON line each way. A request lives only in
the asking process's memory, so it can't outlive that process or be edited on disk.
"""

import hashlib
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ringfence.linux import proc
from ringfence.platform import HAS_PROC
from ringfence.state import state_folder

VERSION = 1
LARGEST = 2**20  # Bytes in a line.
PATIENCE = 2.0  # Seconds for the other end to do its part.
_SUFFIX = f".v{VERSION}"
_LONGEST_ADDRESS = 100


def folder() -> str:
    path = state_folder("approvals")
    os.chmod(path, 0o700)  # Whoever can connect can answer.
    return path


def path_of(id: str) -> str:
    return os.path.join(folder(), id + _SUFFIX)


def identify(document: dict[str, Any]) -> str:
    """An id is a digest of the request and a nonce, so it can't come to stand for another."""
    return hashlib.sha256(encode(document)).hexdigest()[:12]


def live_ids() -> list[str]:
    """The ids of the waiting requests. Sockets left by killed processes are removed."""
    found = []
    for name in os.listdir(folder()):
        if name.endswith(_SUFFIX):
            id = name.removesuffix(_SUFFIX)
            with suppress(OSError):
                try:
                    connect(id).close()
                    found.append(id)
                except ConnectionRefusedError:
                    os.unlink(path_of(id))
    return found


def listen(id: str) -> socket.socket:
    path, listener = path_of(id), socket.socket(socket.AF_UNIX)
    try:
        # `live_ids` removes a socket that refuses connections, so it is named once it listens.
        with _address(path + "~") as address:
            listener.bind(address)
        os.chmod(path + "~", 0o600)
        listener.listen(128)
        os.rename(path + "~", path)
    except BaseException:
        listener.close()
        with suppress(OSError):
            os.unlink(path + "~")
        raise
    return listener


def connect(id: str) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.settimeout(PATIENCE)
        with _address(path_of(id)) as address:
            peer.connect(address)
    except BaseException:
        peer.close()
        raise
    return peer


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def receive(peer: socket.socket) -> dict[str, Any]:
    """Raises `ValueError` for anything but a whole message of this version."""
    with peer.makefile("rb") as lines:
        try:
            message = json.loads(lines.readline(LARGEST))
        except RecursionError:
            raise ValueError("nested too deeply") from None
    if not isinstance(message, dict) or message.get("version") != VERSION:
        raise ValueError("not a message of this version")
    return message


@contextmanager
def _address(path: str) -> Iterator[str]:
    """A name for `path` that fits in a socket address, which is short."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS or not HAS_PROC:
        yield path
        return
    parent = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"{proc.fd_path(parent)}/{os.path.basename(path)}"
    finally:
        os.close(parent)
