"""What the command line offers on this system. Windows has only a part of it."""

from ringfence.platform.portable import WINDOWS, refuse_on_windows

HAS_AUDIT_LOG = not WINDOWS
HAS_OVERLAY = not WINDOWS
"""Whether a run's changes can be kept aside. If not, the current folder is read-only by default."""

MISSING_COMMAND_NOTE = "On Windows, it works only inside WSL 2."

_WINDOWS_COMMANDS = ("run", "policy")


def has_command(name: str) -> bool:
    return not WINDOWS or name in _WINDOWS_COMMANDS


def refuse_command(name: str) -> None:
    """Raise `Unavailable` for a command that `has_command` denies."""
    refuse_on_windows(name, "`ringfence run --isolation wasm` works here")
