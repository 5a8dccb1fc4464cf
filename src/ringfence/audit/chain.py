"""The form of a line, and the hash that ties it to the line before. No I/O.

A hash covers the line's own bytes, so checking one never depends on how JSON is written.
"""

import re
import time
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

VERSION = 1
OPENING = b'{"version":'
LONGEST = 256 * 1024
"""No line is longer, in bytes."""

_START = re.compile(rb'\{"version":[0-9]{1,9},"number":([0-9]{1,18}),')
_END = re.compile(rb',"previous":"([0-9a-f]{64})","hash":"([0-9a-f]{64})"\}')
_END_SIZE = len(',"previous":"","hash":""}') + 128
_UNHASHED = len(',"hash":""}') + 64


class Link(NamedTuple):
    """A record's place in the chain."""

    number: int
    hash: str
    previous: str = ""


ORIGIN = Link(0, "0" * 64)


def append_to(members: str, last: Link) -> tuple[bytes, Link]:
    """Append a record's JSON members to the chain after `last`. Returns the line and its link."""
    number = last.number + 1
    seconds, micro = divmod(time.time_ns() // 1000, 10**6)
    body = (
        f'{{"version":{VERSION},"number":{number},"time":"{_second(seconds)}.{micro:06}Z",'
        f'{members},"previous":"{last.hash}"'
    ).encode()
    digest = sha256(body).hexdigest()
    return b'%b,"hash":"%b"}\n' % (body, digest.encode()), Link(number, digest)


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def claimed(line: bytes) -> Link | None:
    """The link that a line states, unverified. The line has no newline."""
    start, end = _START.match(line), _END.fullmatch(line[-_END_SIZE:])
    return Link(int(start[1]), end[2].decode(), end[1].decode()) if start and end else None


def checked(line: bytes) -> Link | None:
    """The link of a line, if the line matches its own hash."""
    link = claimed(line)
    return link if link and sha256(line[:-_UNHASHED]).hexdigest() == link.hash else None
