"""Exit statuses, in the convention of shells and timeout(1)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringfence.platform import portable

if TYPE_CHECKING:
    from ringfence.result import Result

TIMED_OUT = 124
OWN_ERROR = 125
NOT_STARTED = 126
NOT_FOUND = 127


def signal_status(name: str) -> int:
    """What a shell reports for a program that this signal ended."""
    return 128 + portable.signal_number(name)


def exit_status(result: Result) -> int:
    """The status that stands for a result. A run that hit a limit never gives 0."""
    if result.reason == "exited" and result.exit_code is not None:
        return result.exit_code
    if result.reason == "timeout":
        return TIMED_OUT
    if result.reason in ("error", "invalid"):
        return OWN_ERROR
    return 128 + result.signal if result.signal else signal_status("SIGKILL")
