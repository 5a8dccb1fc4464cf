"""Servers that tests start on loopback. Each keeps a record of what reached it."""

import contextlib
import datetime
import http.server
import os
import pwd
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from leftovers import eventually

PATIENCE = 30  # Seconds that a server waits for a peer.
PEM = serialization.Encoding.PEM


class Authority:
    """A certificate authority. Its certificate is at `path`; its key is never written."""

    def __init__(self, folder):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=Test authority {os.urandom(4).hex()}")
        signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.path = Path(folder, "authority.pem")
        self.path.write_bytes(
            self._sign(self._name, self._key, 1, x509.BasicConstraints(True, 0), signs_certificates)
        )

    def context(self, *names, days_left=1):
        """What a server needs to prove that it is `names`."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name.from_rfc4514_string("CN=Test server")
        known_as = x509.SubjectAlternativeName([x509.DNSName(name) for name in names])
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self._sign(subject, key, days_left, known_as))
            file.write(key.private_bytes(PEM, *plain))
            context.load_cert_chain(file.name)
        return context

    def _sign(self, subject, key, days_left, *extensions):
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days_left)
        start = end - datetime.timedelta(2)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), start, end
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=True)
        for identifier in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(identifier, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


class Server(socketserver.ThreadingTCPServer):
    """Calls `talk(socket)` in a thread for each connection, while it is entered."""

    request_queue_size = 1024

    def __init__(self, talk, *, host="127.0.0.1", tls=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), None)
        self.port = self.server_address[1]
        self.connections = 0
        self._talk, self._tls, self._open = talk, tls, set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for peer in list(self._open):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def get_request(self):
        peer, address = super().get_request()
        peer.settimeout(PATIENCE)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            peer = self._tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
        self.connections += 1
        self._open.add(peer)
        return peer, address

    def finish_request(self, peer, _):
        with contextlib.suppress(OSError):  # Being cut off is what many of the tests are about.
            self._talk(peer)
        self._open.discard(peer)


class Recorder(Server):
    """Answers "heard" to the first bytes of a connection, and keeps all of them in `received`."""

    def __init__(self, **where):
        super().__init__(self._listen, **where)
        self.received = bytearray()

    def _listen(self, peer):
        if data := peer.recv(2**16):
            self.received += data
            peer.sendall(b"heard")
        while data := peer.recv(2**16):
            self.received += data


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


class Web(Server):
    """HTTP/1.1. A path in `pages` gets those bytes, or that function; any other gets "hello"."""

    def __init__(self, pages=(), **where):
        super().__init__(lambda peer: Exchange(peer, ("", 0), self), **where)
        self.pages = dict(pages)
        self.requests = []
        self.scheme = "https" if self._tls else "http"

    def url(self, host, path="/"):
        return f"{self.scheme}://{host}:{self.port}{path}"

    @property
    def paths(self):
        return [request.path for request in self.requests]


class Exchange(http.server.BaseHTTPRequestHandler):
    """What a page's function is given: the request, with its `body`, and ways to answer."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(Request(self.command, self.path, self.headers, self.body))
        page = self.server.pages.get(self.path, b"hello")
        if callable(page):
            page(self)
        else:
            self.reply(page)

    do_POST = do_DELETE = do_GET

    def reply(self, body, headers=(), status=200):
        self._begin(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(body)

    def stream(self, chunks, headers=()):
        self._begin(200, {"Transfer-Encoding": "chunked", **dict(headers)})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def git_pages(folder):
    """Git's smart protocol at /project.git, for a repository whose `greeting` says hello."""

    def git(*words, stdin=b""):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        env = {"PATH": os.environ["PATH"]}
        argv = ["git", "-C", folder, *identity, *words]
        return subprocess.run(argv, input=stdin, env=env, capture_output=True, check=True).stdout

    def advertise(exchange):
        refs = git("upload-pack", "--stateless-rpc", "--advertise-refs", ".")
        kind = {"Content-Type": "application/x-git-upload-pack-advertisement"}
        exchange.reply(b"001e# service=git-upload-pack\n0000" + refs, kind)

    def send_pack(exchange):
        pack = git("upload-pack", "--stateless-rpc", ".", stdin=exchange.body)
        exchange.reply(pack, {"Content-Type": "application/x-git-upload-pack-result"})

    Path(folder, "greeting").write_text("hello")
    git("init")
    git("add", "greeting")
    git("commit", "-m", "Greet")
    return {
        "/project.git/info/refs?service=git-upload-pack": advertise,
        "/project.git/git-upload-pack": send_pack,
    }


def reserved_port():
    """A port for a server that starts later, which the kernel gives to nobody else for a minute.

    The side of a connection that closes first keeps its port in TIME_WAIT. A server that names the
    port, with SO_REUSEADDR as usual, can still have it.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        listener.accept()[0].close()
        client.recv(1)
        return listener.getsockname()[1]


@contextlib.contextmanager
def postgresql(programs):
    """Yield the port of a new PostgreSQL, and a function that counts its connections so far."""
    # It refuses to run as root.
    nobody = pwd.getpwnam("nobody")
    owner = {"user": nobody.pw_uid, "group": nobody.pw_gid} if os.getuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="ringfence-postgresql-") as folder:
        if owner:
            os.chown(folder, *owner.values())
        how = {"cwd": folder, "env": {"LC_ALL": "C"}, **owner}
        create = [programs / "initdb", "--no-sync", "--auth=trust", "--username=test", "data"]
        subprocess.run(create, capture_output=True, check=True, **how)
        port = reserved_port()
        log = Path(folder, "log")
        start = [programs / "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port)]
        start += ["-k", "", "--log_connections=on"]
        with log.open("w") as file, subprocess.Popen(start, stderr=file, **how) as server:
            try:
                assert eventually(lambda: "ready to accept" in log.read_text(), seconds=PATIENCE)
                yield port, lambda: log.read_text().count("connection received")
            finally:
                server.terminate()
