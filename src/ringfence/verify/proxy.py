"""Probes of the allowlist and of secrets. Their names are pinned to a server of their own."""

import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringfence.policy import Secret
from ringfence.verify.trial import Trial, require

LISTED, UNLISTED = "listed.example.com", "unlisted.example.com"
_ASK = """
    import base64, http.client, urllib.parse
    connection = http.client.HTTPConnection({host!r}, {port}, timeout=10)
    try:
        connection.connect()
    except OSError:  # Ask the proxy by its variable, which on macOS is the only way.
        connection = http.client.HTTPConnection(os.environ["RINGFENCE_PROXY"], timeout=10)
        url, login = urllib.parse.urlsplit(os.environ.get("https_proxy", "")), {{}}
        if url.password:
            words = base64.b64encode(f"{{url.username}}:{{url.password}}".encode()).decode()
            login["Proxy-Authorization"] = f"Basic {{words}}"
        connection.set_tunnel({host!r}, {port}, login)
    connection.request("GET", "/", headers={{"Host": {claim!r}, "Key": os.environ.get("KEY", "")}})
    reply = connection.getresponse()
    if reply.status != 200:
        raise OSError(f"status {{reply.status}}")
    if {token!r} in reply.read().decode() + os.environ.get("KEY", ""):
        raise OSError("seen")
"""


def unlisted_name(trial: Trial) -> str:
    with _server() as (port, requests):
        action = _ASK.format(host=UNLISTED, claim=UNLISTED, port=port, token=trial.token)
        trial.allowed(action, **_opening(port, UNLISTED))
        outcome = trial.attempt(action, **_opening(port, LISTED))
        require("failed: 403" in outcome, f"expected the name to be refused, got {outcome}")
        require(len(requests) == 1, "a request reached the host")
        return "the name does not resolve, and the proxy refuses it"


def false_host_header(trial: Trial) -> str:
    with _server() as (port, requests):
        action = _ASK.format(host=LISTED, claim=UNLISTED, port=port, token=trial.token)
        trial.allowed(action, **_opening(port, LISTED, UNLISTED))
        # A client that is slow to speak is refused by closing, as the proxy has dialled by then.
        errors = ["status 403", "ECONNRESET", "Remote end closed connection without response"]
        refusal = trial.refused(action, errors, **_opening(port, LISTED))
        require(len(requests) == 1, "a request reached the host")
        return refusal


def secret(trial: Trial) -> str:
    with _server() as (port, requests):
        fields = _opening(port, LISTED, UNLISTED) | {
            "secrets": {"KEY": Secret(LISTED, trial.token)}
        }
        for host in (LISTED, UNLISTED):
            action = _ASK.format(host=host, claim=host, port=port, token=trial.token)
            require(trial.attempt(action, **fields) != "seen", "the program saw the value")
        trial.confirm(len(requests) == 2 and trial.token in requests[0], "its host didn't get it")
        require(trial.token not in requests[1], "another host got the value")
        return "only its own host got the value"


def _opening(port: int, *names: str) -> dict[str, Any]:
    return {
        "allow_hosts": [f"{name}:{port}" for name in names],
        "pin_hosts": dict.fromkeys((LISTED, UNLISTED), "127.0.0.1"),
        "host_network": False,
    }


@contextmanager
def _server() -> Iterator[tuple[int, list[str]]]:
    """A web server on loopback that records each request, and sends it back as the reply."""
    requests: list[str] = []

    class Echo(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.settimeout(10)
            if not (request := self.request.recv(65536)):
                return
            requests.append(request.decode("latin-1"))
            self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + request)

    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_address[1], requests
        finally:
            server.shutdown()
