"""The command line. Each command is a module of that name, which exposes `command`."""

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
    gc.freeze()  # Or Python would take every module apart on its way out.
    sys.exit(status)


def _fill_standard_streams() -> None:
    """Put /dev/null on a closed stream, or the next descriptor we open would pass for it."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # The lowest free number.
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def _prestart_fork_server() -> None:
    """Let the fork server start while click is imported and the flags are parsed.

    `foreground` ends the fork server again if the chosen back end has no use for it.
    """
    if sys.platform == "linux" and sys.argv[1:2] in _SANDBOX_COMMANDS:
        gc.set_threshold(_FIRST_COLLECTION)
        from ringfence.sandbox.runtime import waiting

        waiting.spare_imports()
        from ringfence.backends import fork_server

        fork_server.start_ahead()
