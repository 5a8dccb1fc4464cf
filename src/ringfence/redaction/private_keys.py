"""Finds where a PEM private key ends, though it be indented, quoted, numbered or cut short."""

import re

LONGEST = 64 * 1024
_DOUBTS = 8  # Lines in a row that may be part of a key without looking like one.
_LAST_LINES = 2  # A short last line, and PGP's checksum.

_BREAK = re.compile(rb"(-----END [A-Z0-9 ]{0,41}-----)|(-----BEGIN )|\n")
_BODY = re.compile(rb"[A-Za-z0-9+/]{40}")
_SHORT = re.compile(rb"\s*+[A-Za-z0-9+/=]++\s*+")
_FILLER = re.compile(rb"\A[\W\d]*+\Z|(?:Proc-Type|DEK-Info|Version|Comment): ")


def key_end(data: bytes, start: int, final: bool) -> int | None:
    """The end of the key whose header ends at `start`, or None if more data could move it.

    Without a footer it ends with the last line that looks like a key's, so that a mention of
    the header doesn't swallow the output that follows.
    """
    limit = min(len(data), start + LONGEST)
    end = position = start
    doubts = 0
    while True:
        found = _BREAK.search(data, position, limit)
        if found and found[1]:
            return found.end()
        if not found and not final and limit < start + LONGEST:
            return None
        line = data[position : found.start() if found else limit]
        is_last = end > start and not doubts and _SHORT.fullmatch(line)
        if is_body := _BODY.search(line):
            doubts = 0
        else:
            doubts += 1
        if is_body or is_last:
            end = position + len(line.rstrip())
        if not found or found[2] or doubts > _DOUBTS:
            return end
        expected = position == start or (end > start and doubts <= _LAST_LINES)
        if not (expected or is_body or _SHORT.fullmatch(line) or _FILLER.search(line)):
            return end
        position = found.end()
