"""Makes requests of Firecracker's API."""

from __future__ import annotations

import http.client
import json
import socket
from collections.abc import Iterable

MAX_ANSWER = 4096  # bytes that are read of a refusal


def put_all(line: socket.socket, requests: Iterable[tuple[str, object]]) -> None:
    """PUT each body at its path, on a connection to the API socket, and close that."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock, connection.auto_open = line, False  # It must never dial that name.
    try:
        for path, body in requests:
            connection.request("PUT", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as answer:
                said = answer.read(MAX_ANSWER)
            if answer.status != 204:
                raise RuntimeError(f"Firecracker refused {path}: {_fault(said)}")
    except (OSError, http.client.HTTPException) as error:
        raise RuntimeError(f"Firecracker stopped answering: {error!r}") from None
    finally:
        connection.close()


def _fault(said: bytes) -> str:
    try:
        return str(json.loads(said)["fault_message"])
    except (ValueError, LookupError, TypeError):
        return said.decode(errors="replace")
