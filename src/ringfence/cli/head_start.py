"""Gets a sandbox under way before the command line has been read, which takes as long."""

import gc
import sys

_SANDBOXING = (["run"], ["shell"])
_FIRST_COLLECTION = 100_000  # new objects; the imports make fewer, and next to no garbage


def begin() -> None:
    if sys.platform == "linux" and sys.argv[1:2] in _SANDBOXING:
        gc.set_threshold(_FIRST_COLLECTION)
        from ringfence.sandbox.runtime import waiting

        waiting.spare_imports()
        from ringfence.backends import fork_server

        fork_server.start_ahead()


def end() -> None:
    """The sandbox is open, and may have had no use for what was started."""
    if sys.platform == "linux":
        from ringfence.backends import fork_server

        fork_server.drop_ahead()
