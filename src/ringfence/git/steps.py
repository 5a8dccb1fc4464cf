"""The files in a git folder from which `rebase --continue` and its like take commands."""

from __future__ import annotations

import re

_STEP = (
    rb"[ \t]*(?:#.*|(?:p|pick|r|reword|e|edit|s|squash|f|fixup|d|drop|b|break|l|label|t|reset|m"
    rb"|merge|u|update-ref|revert|noop)(?:[ \t].*)?|)"
)
_STRATEGY = rb"(?:ort|recursive|resolve|ours|subtree|octopus)"
HARMLESS_LINES = {
    "rebase-merge/git-rebase-todo": _STEP,
    "sequencer/todo": _STEP,
    "rebase-merge/strategy": _STRATEGY + b"?",
    "sequencer/opts": rb"\[options\]|\t(?!strategy =|gpg-sign)[\w-]+ = [\w-]+|\tstrategy = %s|"
    % _STRATEGY,
    "rebase-merge/gpg_sign_opt": b"",
    "rebase-apply/apply-opt": rb"(?: *'(?:-[pC]\d+|--(?:ignore-)?whitespace(?:=\w+)?)')* *",
}
"""By path within a git folder, the lines that make git run nothing."""


def runs_nothing(name: str, data: bytes) -> bool:
    return all(re.fullmatch(HARMLESS_LINES[name], line) for line in data.split(b"\n"))
