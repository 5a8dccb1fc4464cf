"""Finds keys and tokens by their formats, and the ends of PEM private keys.

A private key may be indented, quoted, numbered or cut short.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from ringfence.redaction.stream import Match


class Format(NamedTuple):
    """A token is one of `leads`, then `proof`, then any length of `rest`, as expressions.

    `proof` is bounded, and more data can't undo it; `pending` matches whatever could still grow
    into it. If they have a group, the secret starts there. A `weak` lead counts only at the start
    of a word, and a `label` stays visible.
    """

    name: str
    leads: list[bytes]
    lead: Literal["strong", "weak", "label"]
    proof: bytes
    pending: bytes
    rest: bytes | None = None


def _run(
    name: str,
    leads: str,
    alphabet: str,
    least: int,
    lead: Literal["strong", "weak", "label"] = "strong",
) -> Format:
    """A format whose body is at least so many characters of one alphabet."""
    proof, pending, rest = (
        f"[{alphabet}]{count}".encode() for count in (f"{{{least}}}", f"{{0,{least}}}+", "*")
    )
    return Format(name, leads.encode().split(b"|"), lead, proof, pending, rest)


_PLAIN, _URL, _BASE64 = "A-Za-z0-9", r"\w-", "A-Za-z0-9+/="
_AWS_LABELS = "|".join(
    f"{label}{sign}"
    for label in ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY", "SecretAccessKey")
    for sign in ("=", " = ", '="', "='", ": ", '": "', '":"', "': '")
)
_SCHEMES = "Bearer |" + "|".join(
    f"uthorization: {scheme} " for scheme in ("bearer", "Basic", "basic", "Token", "token")
)
_USER, _PASSWORD = rb'[^\x00-\x20"<>/?#@:\[]{0,128}+:', rb'[^\x00-\x20"<>/@]{1,256}+'

PRIVATE_KEY = Format(
    "private-key",
    [b"-----BEGIN "],
    "strong",
    rb"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----",
    rb"[A-Z0-9 ]{0,41}+-{0,4}",
)

FORMATS = (
    _run("aws-key", "AKIA|ASIA", "A-Z0-9", 16, "weak"),
    _run("aws-secret", _AWS_LABELS, _BASE64, 40, "label"),
    _run("azure-key", "AccountKey=|SharedAccessKey=", _BASE64, 40, "label"),
    _run("digitalocean-token", "dop_v1_|doo_v1_|dor_v1_", _PLAIN, 40),
    _run("google-key", "AIza", _URL, 35, "weak"),
    _run("google-token", "ya29.|GOCSPX-", r"\w.-", 24),
    _run("github-token", "ghp_|gho_|ghu_|ghs_|ghr_", _PLAIN, 30),
    _run("github-token", "github_pat_", r"\w", 30),
    _run("gitlab-token", "glpat-|gldt-|glrt-|glptt-|glcbt-", r"\w.-", 20),
    _run("slack-token", "xoxb-|xoxp-|xoxa-|xoxr-|xoxs-|xoxe-|xapp-", _URL, 16),
    _run("slack-webhook", "hooks.slack.com/services/", r"\w/", 24, "label"),
    _run("anthropic-key", "sk-ant-", _URL, 20),
    _run("openai-key", "sk-proj-|sk-svcacct-|sk-admin-", _URL, 20),
    _run("openai-key", "sk-", _PLAIN, 20, "weak"),
    _run("huggingface-token", "hf_", _PLAIN, 30, "weak"),
    _run("stripe-key", "sk_live_|sk_test_|rk_live_|rk_test_|whsec_", _PLAIN, 16),
    _run("npm-token", "npm_", _PLAIN, 30),
    _run("pypi-token", "pypi-Ag", _URL, 30),
    _run("authorization", _SCHEMES, r"\w.~+/=-", 16, "label"),
    Format(
        "jwt",
        [b"eyJ"],
        "weak",
        rb"[\w-]{8,1024}+\.ey",
        rb"[\w-]{0,1024}+(?:\.e?)?",
        rb"[\w.-]*",
    ),
    Format(
        "password",
        [b"://"],
        "label",
        rb"%b(%b)(?=@)" % (_USER, _PASSWORD),
        rb"%b(%b)" % (_USER, _PASSWORD),
    ),
    PRIVATE_KEY,
)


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
