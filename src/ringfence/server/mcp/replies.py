"""Turns what a sandbox produced into what fits a model's context."""

import base64
import errno
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from mcp import types

from ringfence.errors import printable
from ringfence.policy import format_size
from ringfence.result import Change, Result
from ringfence.workspace.report import Report

_MOST_PICTURES, _MOST_DENIALS, _WIDEST_NOTE = 8, 10, 1000
_MOST_LEFT_OUT = 20
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_TEXT_FORMS = ("text/markdown", "text/plain", "application/json", "text/html")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_FILE_FIXES = {
    errno.EROFS: "Write in the working or temp folder, or ask for --write PATH.",
    errno.EACCES: "If the policy keeps it from you, ask for --read PATH or --write PATH.",
    errno.ENOENT: "If it is on the user's machine, outside the sandbox, ask for --read PATH.",
    errno.ENOSPC: "Remove some files, or ask for a larger --disk.",
}
_ASK = "No tool changes the policy: ask the user to change the flags of `ringfence mcp`."


@dataclass
class Reply:
    """A tool's reply. `text` is cut to size. `notes` follow it, and so survive the cut."""

    text: str = ""
    notes: list[str] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)
    failed: bool = False

    def render(self, reply_size: int, picture_size: int) -> types.CallToolResult:
        images: list[types.ContentBlock] = []
        notes, room = [cut(note, _WIDEST_NOTE) for note in self.notes], picture_size
        for data in self.pictures:
            if (kind := picture_type(data)) and len(data) <= room and len(images) < _MOST_PICTURES:
                room -= len(data)
                encoded = base64.b64encode(data).decode()
                images.append(types.ImageContent(data=encoded, mime_type=kind))
        if missing := len(self.pictures) - len(images):
            notes.append(
                f"Pictures left out: {missing}. A reply holds {_MOST_PICTURES} valid ones, of "
                f"{format_size(picture_size)} in all; show fewer or smaller ones."
            )
        text = cut(self.text, reply_size)
        if notes:
            text += "\n" * bool(text and not text.endswith("\n"))
            text += "\n".join(f"[{note}]" for note in notes)
        if text or not images:
            # File names can hold surrogates, which JSON in UTF-8 can't.
            text = text.encode(errors="backslashreplace").decode()
            images.insert(0, types.TextContent(text=text or "[No output.]"))
        return types.CallToolResult(content=images, is_error=self.failed)


def cut(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    half = size // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters cut …]\n{text[-half:]}"


def picture_type(data: bytes) -> str | None:
    """By content, since a model's API rejects a conversation over one mislabelled image."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.S)), None)


def visible(line: str) -> str:
    return printable(line, keep="\t")


def listing(report: Report, changes: Iterable[Change] | None = None) -> str:
    """Git's refs, what is left out and the protected paths come first, where no cut takes them."""
    refs = (f"git      {line}" for line in report.ref_lines())
    left_out = (f"left out {line}" for line in report.left_out_lines()[:_MOST_LEFT_OUT])
    more = [f"left out {len(report.left_out) - _MOST_LEFT_OUT:,} more"]
    lines = (*refs, *left_out, *more * (len(report.left_out) > _MOST_LEFT_OUT))
    return "".join(f"{line}\n" for line in (*lines, *report.lines(changes)))


def refusal(problem: str) -> Reply:
    return Reply(notes=[problem, _ASK], failed=True)


def of_file_error(error: OSError) -> Reply:
    fix = _FILE_FIXES.get(error.errno or 0)
    return Reply(str(error), [fix] if fix else [], failed=True)


def of_run(result: Result) -> Reply:
    reply = Reply(failed=not result.ok)
    parts = [result.stdout, result.stderr and f"[stderr]\n{result.stderr}"]
    for shown in result.displays:
        if picture := next((shown[k] for k in _SIGNATURES if isinstance(shown.get(k), bytes)), b""):
            reply.pictures.append(picture)
        elif kind := next((kind for kind in _TEXT_FORMS if kind in shown), None):
            text = shown[kind] if isinstance(shown[kind], str) else json.dumps(shown[kind])
            parts.append(text * (text != result.value))
    parts.append(result.value or "")
    if error := result.error:
        parts.append(error.traceback or f"{error.name}: {error.message}")
    text = "\n".join(part.removesuffix("\n") for part in parts if part)
    reply.text = _COLOURS.sub("", text)

    notes = reply.notes
    if result.truncated:
        notes.append("More of the middle was dropped than is counted above.")
    if result.reason != "exited" or not (result.ok or result.error):
        notes.append(result.message)
    if result.restarted:
        notes.append("It was restarted: its variables are gone, and the files remain.")
    notes += (f"Denied, {d.kind}: {d.target}; {d.fix}" for d in result.denials[:_MOST_DENIALS])
    if len(result.denials) > _MOST_DENIALS:
        notes.append(f"And {len(result.denials) - _MOST_DENIALS} more denials.")
    if result.denials or result.reason not in ("exited", "signaled", "cancelled"):
        notes.append(_ASK)
    return reply
