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
        tail = self.result.stderr[-1000:].strip()
        # The text is the sandbox's, and tracebacks end up on terminals.
        tail = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in tail)
        return f"{self.result.message}\n{tail}" if tail else self.result.message
