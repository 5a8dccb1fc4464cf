"""Writes edits in git's patch format.

The patch is always valid UTF-8: a file that isn't is written as a binary patch. Hunks are
anchored on unique lines, as in patience diff, so hostile text can't make the time quadratic.
"""

from __future__ import annotations

import base64
import os
import string
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from ringfence.errors import SandboxError
from ringfence.git.objects import blob_id
from ringfence.git.shown import CONFIG, CONFIG_NAMES, as_shown
from ringfence.policy.kinds import format_size
from ringfence.safefs.tree import FILE, LINK, FileState
from ringfence.workspace.edits import Edit
from ringfence.workspace.tree import WorkspaceTree

MAX_BYTES = 256 << 20  # of both sides of all files; a patch is held in memory
_MAX_TEXT = 16 << 20
_MOST_HELD, _MAX_HELD = 200, 1 << 20  # files in git folders that are shown, and bytes of each
_LINK_MODE = "120000"
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_ESCAPES = {0x09: r"\t", 0x0A: r"\n", 0x22: r"\"", 0x5C: r"\\"}
_CONTEXT = 3
_SMALL = 10_000  # pairs of lines that difflib may compare at once
_ROUNDS = 6

_Gap = tuple[int, int, int, int]  # old[a:b] becomes new[c:d]


class _Blob(NamedTuple):
    mode: str
    data: bytes


class Count(NamedTuple):
    """The lines that a file gains and loses; None for one that is binary, or over 16 MiB."""

    path: str
    added: int | None
    removed: int | None


def is_unpatchable(path: str) -> bool:
    """Whether `git apply` refuses the path, as it does all in any git folder."""
    return ".git" in path.lower().split("/")


def count(
    edits: list[Edit], host: WorkspaceTree | None, read_new: Callable[[str, int], bytes]
) -> list[Count]:
    """The size of each file's part of the patch. One file is read at a time, so any set will do."""
    counts = []
    for edit in edits:
        path, before = edit.path, host.look(edit.path) if host else None
        if is_unpatchable(path):
            continue
        if any(side and side.size > _MAX_TEXT for side in (before, edit.new)):
            counts.append(Count(path, None, None))
            continue
        old, new = _blob(path, before, host.read) if host else None, _blob(path, edit.new, read_new)
        if old == new:
            continue
        old_text, new_text = (_text(blob.data if blob else b"") for blob in (old, new))
        if old_text is None or new_text is None:
            counts.append(Count(path, None, None))
        else:
            body = "".join(_hunks(old_text, new_text))
            counts.append(Count(path, body.count("\n+"), body.count("\n-")))
    return sorted(counts)


def render(
    edits: list[Edit], host: WorkspaceTree | None, read_new: Callable[[str, int], bytes]
) -> str:
    """The patch that takes the host's files, as they are now, to their new state."""
    shown = [edit for edit in edits if not is_unpatchable(edit.path)]
    sides = [(edit.path, host.look(edit.path) if host else None, edit.new) for edit in shown]
    sizes = [(side.size, path) for path, *both in sides for side in both if side]
    if sum(size for size, _ in sizes) > MAX_BYTES:
        size, path = max(sizes)
        raise SandboxError(
            f"the changed files are too large for a diff (over {format_size(MAX_BYTES)}; "
            f"{path!r} is {format_size(size)}); they can still be listed and committed"
        )
    parts = list(_held_in_git(edits, host, read_new))
    configs = {edit.path for edit in shown if edit.settings}
    for path, before, after in sides:
        old = _blob(path, before, host.read) if host else None
        new = _blob(path, after, read_new)
        if path in configs:
            old, new = _masked(old), _masked(new)
        if old and new and (old.mode == _LINK_MODE) != (new.mode == _LINK_MODE):
            parts += [*_section(path, old, None), *_section(path, None, new)]
        elif old != new:
            parts += _section(path, old, new)
    return "".join(parts)


def _held_in_git(
    edits: list[Edit], host: WorkspaceTree | None, read_new: Callable[[str, int], bytes]
) -> Iterator[str]:
    """The settings and hooks that wait for review, as comments, which `git apply` skips."""
    held = (e for e in edits if e.protected and e.new and is_unpatchable(e.path) and e.kind)
    # Git runs no sample hook, and each `git init` writes hundreds of lines of them.
    for count, edit in enumerate(e for e in held if not e.path.endswith(".sample")):
        path, before = edit.path, host.look(edit.path) if host else None
        if count >= _MOST_HELD or any(s and s.size > _MAX_HELD for s in (before, edit.new)):
            yield f"# {_quoted(path)} is protected, and not shown here\n"
            continue
        old = _blob(path, before, host.read) if host else None
        new = _blob(path, edit.new, read_new)
        if path.rpartition("/")[2] in CONFIG_NAMES:
            # If git can't parse the new one, it has no token of the host's, and is shown whole.
            old, new = _masked(old), _masked(new) if edit.settings else new
        if old != new:
            yield from (
                f"# {line}\n" for line in "".join(_section(path, old, new)).split("\n")[:-1]
            )


def _masked(blob: _Blob | None) -> _Blob | None:
    return blob and blob._replace(data=as_shown(CONFIG, blob.data))


def _blob(path: str, entry: FileState | None, read: Callable[[str, int], bytes]) -> _Blob | None:
    if entry and entry.kind == LINK:
        return _Blob(_LINK_MODE, os.fsencode(entry.content))
    if entry and entry.kind == FILE:
        return _Blob("100755" if entry.mode & 0o100 else "100644", read(path, entry.size))
    return None


def _section(path: str, old: _Blob | None, new: _Blob | None) -> Iterator[str]:
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield f"diff --git {a} {b}\n"
    mode = ""
    if old and new and old.mode == new.mode:
        mode = f" {old.mode}"
    elif old and new:
        yield f"old mode {old.mode}\nnew mode {new.mode}\n"
        if old.data == new.data:
            return
    elif old:
        yield f"deleted file mode {old.mode}\n"
    elif new:
        yield f"new file mode {new.mode}\n"
    before, after = old.data if old else b"", new.data if new else b""
    old_text, new_text = _text(before), _text(after)
    if old_text is None or new_text is None:
        yield f"index {_id(old)}..{_id(new)}{mode}\nGIT binary patch\n"
        yield from _literal(after)
        yield from _literal(before)  # For `git apply --reverse`.
        return
    yield f"index {_id(old)[:7]}..{_id(new)[:7]}{mode}\n"
    if before or after:
        tab = "\t" if " " in path else ""
        yield f"--- {a + tab if old else '/dev/null'}\n+++ {b + tab if new else '/dev/null'}\n"
        yield from _hunks(old_text, new_text)


def _text(data: bytes) -> str | None:
    try:
        return None if len(data) > _MAX_TEXT or b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _id(blob: _Blob | None) -> str:
    return blob_id(blob.data).hex() if blob else "0" * 40


def _literal(data: bytes) -> Iterator[str]:
    yield f"literal {len(data)}\n"
    packed = zlib.compress(data, 1)
    for at in range(0, len(packed), len(_LENGTHS)):
        line = packed[at : at + len(_LENGTHS)]
        yield f"{_LENGTHS[len(line) - 1]}{base64.b85encode(line, pad=True).decode()}\n"
    yield "\n"


def _quoted(name: str) -> str:
    escaped = "".join(
        _ESCAPES.get(byte) or (chr(byte) if 0x20 <= byte < 0x7F else f"\\{byte:03o}")
        for byte in os.fsencode(name)
    )
    return name if escaped == name else f'"{escaped}"'


def _hunks(before: str, after: str) -> Iterator[str]:
    old, new = _lines(before), _lines(after)
    groups: list[list[_Gap]] = []
    for gap in _gaps(old, new, (0, len(old), 0, len(new)), _ROUNDS):
        if groups and gap[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(gap)
        else:
            groups.append([gap])
    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first[0]), min(_CONTEXT, len(old) - last[1])
        at = first[0] - lead
        yield f"@@ -{_span(at, last[1] + trail)} +{_span(first[2] - lead, last[3] + trail)} @@\n"
        for a, b, c, d in group:
            yield _marked(" ", old[at:a]) + _marked("-", old[a:b]) + _marked("+", new[c:d])
            at = b
        yield _marked(" ", old[at : at + trail])


def _gaps(old: list[str], new: list[str], gap: _Gap, rounds: int) -> Iterator[_Gap]:
    a, b, c, d = gap
    while a < b and c < d and old[a] == new[c]:
        a, c = a + 1, c + 1
    while a < b and c < d and old[b - 1] == new[d - 1]:
        b, d = b - 1, d - 1
    if a == b and c == d:
        return
    if 0 < (b - a) * (d - c) <= _SMALL:
        for tag, i, j, k, m in SequenceMatcher(None, old[a:b], new[c:d]).get_opcodes():
            if tag != "equal":
                yield a + i, a + j, c + k, c + m
    elif rounds and a < b and c < d and (anchors := _anchors(old[a:b], new[c:d])):
        i, k = a, c
        for j, m in [*anchors, (b - a, d - c)]:
            yield from _gaps(old, new, (i, a + j, k, c + m), rounds - 1)
            i, k = a + j + 1, c + m + 1
    else:
        yield a, b, c, d


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run of lines that each side has once, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(at, places[line]) for at, line in enumerate(old) if line in places]
    ends: list[int] = []
    lengths = []
    for _, place in pairs:
        length = bisect_left(ends, place)
        ends[length : length + 1] = [place]
        lengths.append(length)
    run: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(run) - 1:
            run.append(pair)
    return run[::-1]


def _lines(text: str) -> list[str]:
    *whole, rest = text.split("\n")  # Not splitlines, which knows more line ends than git does.
    lines = [f"{line}\n" for line in whole]
    return [*lines, f"{rest}\n\\ No newline at end of file\n"] if rest else lines


def _span(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> str:
    return mark + mark.join(lines) if lines else ""
