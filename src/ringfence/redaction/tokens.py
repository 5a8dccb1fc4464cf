"""Finds keys and tokens by their formats."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from ringfence.redaction.formats import FORMATS, PRIVATE_KEY, Format
from ringfence.redaction.private_keys import key_end
from ringfence.redaction.stream import Match

# A word also starts after an escape: a string's, a URL's, or a terminal's colour.
_WORD_START = re.compile(rb"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[0-9\[][mK])")
_LEADS = {lead: form for form in FORMATS for lead in form.leads}
_BEGINNINGS = {
    lead[:length]
    for lead, form in _LEADS.items()
    if form.lead != "label"
    for length in range(1, len(lead))
}
_LONGEST_BEGINNING = max(map(len, _BEGINNINGS))

# A format's expressions are compiled when its lead is first seen.
_compiled = cache(re.compile)


def _index() -> tuple[re.Pattern[bytes], dict[int, list[tuple[bytes, int]]]]:
    """An expression that stops at each lead's rarest byte, and the leads for each such byte.

    Ordinary text is mostly small letters and spaces, which the engine can then skip in one loop.
    """
    leads = defaultdict(list)
    for lead in _LEADS:
        rare = [at for at, byte in enumerate(lead) if byte in b"_-:BIJK"]
        at = rare[0] if rare else lead.index(b".")
        leads[lead[at]].append((lead, at))
    branches = []
    for byte, group in leads.items():
        checks = (
            b"(?<=%b)(?=%b)" % (re.escape(lead[: at + 1]), re.escape(lead[at + 1 :]))
            for lead, at in group
        )
        branches.append(b"%b(?:%b)" % (re.escape(bytes([byte])), b"|".join(checks)))
    return re.compile(b"|".join(branches)), leads


_ANCHOR, _ANCHORED = _index()


def find(data: bytes, start: int, final: bool) -> tuple[list[Match], int]:
    matches, undecided = [], [len(data)]
    for form, first, body in _candidates(data):
        proof = _compiled(form.proof).match(data, body)
        found = proof or _compiled(form.pending).fullmatch(data, body)
        if not found or (begin := found.start(1) if found.lastindex else first) < start:
            continue
        end = proof.end() if proof else None
        if end and form is PRIVATE_KEY:
            end = key_end(data, end, final)
        if end:
            rest = _compiled(form.rest) if form.rest else None
            matches.append(Match(begin, end, form.name, rest))
        else:
            undecided.append(begin)
    for at in range(max(start, len(data) - _LONGEST_BEGINNING), len(data)):
        if data[at:] in _BEGINNINGS and _WORD_START.match(data, at):
            undecided.append(at)
    return matches, len(data) if final else min(undecided)


def _candidates(data: bytes) -> Iterator[tuple[Format, int, int]]:
    """For each lead: its format, where masking would start, and where the lead ends."""
    for anchor in _ANCHOR.finditer(data):
        for lead, offset in _ANCHORED[data[anchor.start()]]:
            at = anchor.start() - offset
            if at < 0 or not data.startswith(lead, at):
                continue
            form, body = _LEADS[lead], at + len(lead)
            if form.lead != "label" and _WORD_START.match(data, at):
                yield form, at, body
            elif form.lead != "weak":
                # Within a word the lead stays, or most words' last letters would have to wait.
                yield form, body, body
