"""`Directories` and its helpers for this platform, for a back end that also runs on Windows."""

import sys

if sys.platform == "win32":
    from ringfence.platform.windows_access import resolve_access
    from ringfence.platform.windows_directories import Directories, parent, sweep
else:
    from ringfence.backends.directories import Directories
    from ringfence.backends.scratch import parent, sweep
    from ringfence.plan.access import resolve_access

__all__ = ["Directories", "parent", "resolve_access", "sweep"]
