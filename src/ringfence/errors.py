"""Exceptions. They are for our side's failures; a program's failure is a `Result`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringfence.result import Result


class RingfenceError(Exception):
    """The base of every exception that ringfence raises."""


class PolicyError(RingfenceError, ValueError):
    """The policy, or an argument that goes with it, is wrong. Nothing ran."""


class Unavailable(RingfenceError):
    """Nothing on this host can enforce the policy. Nothing ran."""


class Denied(RingfenceError):
    """A rule, a grant or an approver refused the action; the message says what to change."""


class SandboxError(RingfenceError):
    """The sandbox itself broke, or was used after it closed."""

    def __str__(self) -> str:
        # Any step can run out of descriptors, and the fix is the same for all.
        text = super().__str__()
        is_starved = "Too many open files" in text and "ulimit" not in text
        return f"{text}; close some sandboxes, or raise `ulimit -n`" if is_starved else text


class Conflict(RingfenceError):
    """A commit would overwrite an edit made outside the sandbox. Nothing was applied."""


class Busy(RingfenceError):
    """The operator's cap on live sandboxes is reached; try again."""


class RunFailed(RingfenceError):
    """Raised by `Result.check()` for a run that was not ok."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        # The text is the sandbox's, and tracebacks end up on terminals.
        tail = printable(self.result.stderr[-1000:].strip(), keep="\n\t")
        return f"{self.result.message}\n{tail}" if tail else self.result.message


def printable(text: str, keep: str = "") -> str:
    """Escape a sandbox's text so that it can't move the cursor or fake a line of ringfence's."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
