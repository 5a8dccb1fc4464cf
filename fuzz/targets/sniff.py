"""A client's first bytes: more of them never undo a verdict, and OpenSSL sees the same name."""

import contextlib
import ssl

from ringfence.network import sniff

_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_asked: list[str] = []
_SERVER.sni_callback = lambda _, name, __: _asked.append(name or "")


def seeds() -> list[bytes]:
    client, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        client.wrap_bio(ssl.MemoryBIO(), hello, False, "example.com").do_handshake()
    return [hello.read(), b"\r\nGET / HTTP/1.1\r\nHost: example.com\r\n\r\n", b"SSH-2.0-x\r\n"]


def check(data: bytes) -> None:
    kind = sniff.classify(data)
    start = data[: sum(data[-1:]) % (len(data) + 1)]
    assert sniff.classify(start) in (kind, sniff.UNDECIDED)
    if kind != sniff.TLS:
        return
    try:
        name = sniff.server_name(data)
    except sniff.Malformed:
        return
    assert sniff.server_name(start) in (name, None)
    _asked.clear()
    (incoming := ssl.MemoryBIO()).write(data)
    with contextlib.suppress(ssl.SSLError):
        _SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    assert _asked in ([], [name])
