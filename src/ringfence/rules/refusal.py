"""Carries a denial out of the depths of a line."""

from ringfence.result import Denial

_LONGEST_TARGET = 200


class Refusal(Exception):
    """`allow` is the name whose listing would lift it, where there is one."""

    def __init__(self, target: str, fix: str = "", *, allow: str | None = None) -> None:
        if len(target) > _LONGEST_TARGET:
            target = target[:_LONGEST_TARGET] + "…"
        self.denial = (
            Denial("command", target, fix)
            if allow is None
            else Denial.fixed_by("command", target, "allow_commands", allow)
        )


def unknowable(target: str) -> Refusal:
    return Refusal(
        target,
        "what this runs can't be known beforehand; write the command out, with no variable, "
        "substitution, glob, brace or ~ in or before its name",
    )


def unreadable(target: str) -> Refusal:
    return Refusal(
        target,
        "this can't be parsed with certainty; correct its syntax, or write it more plainly "
        "(one command a line, arguments quoted, $(...) for backquotes)",
    )
