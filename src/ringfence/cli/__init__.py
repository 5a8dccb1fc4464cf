"""The command line. Each command is a module of the same name that defines `command`."""

import gc
import os
import sys

from ringfence import imports

_SANDBOX_COMMANDS = (["run"], ["shell"])
_FIRST_COLLECTION = 100_000  # new objects; the imports make fewer, and almost no garbage


def main() -> None:
    """Run the command line and exit. No traceback is ever shown."""
    try:
        imports.guard_working_folder()
        _fill_standard_streams()
        _prestart_fork_server()
        from ringfence.cli.entry import dispatch

        status = dispatch()
    except KeyboardInterrupt:
        from ringfence.status import signal_status

        status = signal_status("SIGINT")
    gc.freeze()  # Spares the exit a collection of every module.
    sys.exit(status)


def _fill_standard_streams() -> None:
    """Open /dev/null on any closed standard stream, so that no later file takes its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # The lowest free number.
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def _prestart_fork_server() -> None:
    """Let the fork server start while click is imported and the flags are parsed.

    `foreground` ends the fork server again if the chosen back end has no use for it.
    """
    from ringfence.platform import HAS_FORK_SERVER  # Only now is the working folder guarded.

    if HAS_FORK_SERVER and sys.argv[1:2] in _SANDBOX_COMMANDS:
        gc.set_threshold(_FIRST_COLLECTION)
        from ringfence import waiting

        waiting.spare_imports()
        from ringfence.backends import fork_server

        fork_server.start_ahead()
