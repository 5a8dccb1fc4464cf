"""Checks a log's chain."""

from collections.abc import Iterator
from dataclasses import dataclass

from ringfence.audit import chain
from ringfence.audit.chain import ORIGIN, Link
from ringfence.audit.reader import Line, read


@dataclass(frozen=True)
class Fault:
    """The first thing wrong: a record `edited`, `removed` or `reordered`, or the `head`."""

    kind: str
    number: int | None
    message: str


@dataclass
class Verdict:
    """The result of a check. Every field but `fault` describes the records before the fault."""

    records: int = 0
    first: int | None = None
    head: str = ORIGIN.hash
    unfinished_bytes: int = 0
    since_head: int | None = None
    """How many records came after the head that was given."""
    fault: Fault | None = None


def verify(path: str, head: str | None = None) -> Verdict:
    """Follow the chain through all the log's files. `head` is a hash saved earlier."""
    verdict, last, lines = Verdict(), ORIGIN, read(path)
    for line in lines:
        link = chain.checked(line.data)
        if not link and not line.finished and line.file == path and not chain.claimed(line.data):
            verdict.unfinished_bytes = len(line.data)
            break
        if link and not verdict.records and (line.record() or {}).get("kind") == "rotation":
            last = Link(link.number - 1, link.previous)  # The files before it are gone.
        if not link or (link.number, link.previous) != (last.number + 1, last.hash):
            verdict.fault = _diagnose(line, link, last, lines)
            return verdict
        if link.previous == head:
            verdict.since_head = 0
        if verdict.since_head is not None:
            verdict.since_head += 1
        verdict.records += 1
        verdict.first = verdict.first or link.number
        verdict.head, last = link.hash, link
    if head == verdict.head:
        verdict.since_head = 0
    elif head and verdict.since_head is None:
        rotated = ", or that record has been rotated out" * ((verdict.first or 1) > 1)
        message = f"no record has the head {head}: the log was cut short or rewritten{rotated}"
        verdict.fault = Fault("head", None, message)
    return verdict


def _diagnose(line: Line, link: Link | None, last: Link, rest: Iterator[Line]) -> Fault:
    due = last.number + 1
    if link is None:
        kind, what = "edited", f"record {due} was edited: it doesn't match its hash"
        version = (line.record() or {}).get("version")
        if isinstance(version, int) and version > chain.VERSION:
            what += ", or is of a later format as it says; upgrade ringfence and verify again"
    elif link.number == due:
        # Both records match their own hashes, so whoever edited one rehashed it.
        due = max(last.number, 1)
        kind, what = "edited", f"record {due} was edited, or the next: they aren't linked"
    elif link.number < due:
        kind, what = "reordered", f"record {link.number} is repeated, where record {due} belongs"
    elif any((later := chain.claimed(other.data)) and later.number == due for other in rest):
        kind, what = "reordered", f"record {due} was reordered: {link.number} is in its place"
    else:
        kind, what = "removed", f"record {due} was removed: the next is {link.number}"
    return Fault(kind, due, f"{what} ({line.place})")
