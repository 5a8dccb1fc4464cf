"""Tells TLS and HTTP from other protocols by a client's first bytes. There is no I/O here."""

import re

MAX_HELLO = 1 << 15
MAX_LINE = 1 << 16

TLS, HTTP, OTHER, UNDECIDED = "tls", "http", "other", "undecided"
_METHODS = (b"GET ", b"HEAD ", b"POST ", b"PUT ", b"DELETE ", b"PATCH ", b"OPTIONS ", b"CONNECT ")
# Looser than any server, so that whatever one of them takes for a request is checked as one.
_VERSION = re.compile(rb"[\x00-\x20]HTTP/", re.IGNORECASE)
_START = re.compile(rb"[\s]*[\x21-\x7e]*(?:\s|\Z)")


class Malformed(Exception):
    """The client sent something that can't be checked."""


def classify(data: bytes) -> str:
    if data[:1] in (b"\x15", b"\x16"):
        # Some servers skip warnings that come before the hello, or take any low version.
        return UNDECIDED if len(data) < 2 else TLS if data[1] < 0x10 else OTHER
    if not _START.match(data):
        return OTHER
    line, newline, _ = data.lstrip().partition(b"\n")
    if _VERSION.search(line):
        return HTTP
    return OTHER if newline else UNDECIDED


def may_become_request(data: bytes) -> bool:
    """Whether undecided bytes could start a TLS hello or a request, and so are worth waiting on."""
    text = data.lstrip().upper()
    return data == b"\x16" or any(text[: len(name)] == name[: len(text)] for name in _METHODS)


def server_name(data: bytes) -> str | None:
    """The name in a TLS hello: empty if it has none, None if more bytes are needed."""
    hello, position = b"", 0
    while len(hello) < 4 or len(hello) < 4 + int.from_bytes(hello[1:4]):
        header = data[position : position + 5]
        size = int.from_bytes(header[3:])
        if len(header) == 5 and (header[0] != 0x16 or not size):
            raise Malformed("a broken TLS hello")
        if position + 5 + size > MAX_HELLO:
            raise Malformed(f"a TLS hello of over {MAX_HELLO} bytes")
        if len(data) < position + 5 + size:
            return None
        hello += data[position + 5 : position + 5 + size]
        position += 5 + size
    if hello[0] != 1:
        raise Malformed("a broken TLS hello")
    rest = _take(hello[1:], 3)[0][34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression
        rest = _take(rest, width)[1]
    extensions, names = _take(rest, 2)[0] if rest else b"", []
    while extensions:
        kind, (body, extensions) = extensions[:2], _take(extensions[2:], 2)
        entries = _take(body, 2)[0] if kind == b"\0\0" else b""
        while entries:
            name, entries = _take(entries[1:], 2)
            names.append(name)
    if len(names) > 1 or not all(name and name.isascii() for name in names):
        raise Malformed("a TLS hello with a bad name, or two")
    return names[0].decode() if names else ""


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise Malformed("a broken TLS hello")
    return data[width:end], data[end:]
