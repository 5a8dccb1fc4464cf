"""The host's folders, for a back end that also runs on Windows."""

import sys

if sys.platform == "win32":
    from ringfence.backends.windows_access import resolve_access
    from ringfence.backends.windows_grounds import Grounds, parent, sweep
else:
    from ringfence.backends.access import resolve_access
    from ringfence.backends.grounds import Grounds
    from ringfence.backends.scratch import parent, sweep

__all__ = ["Grounds", "parent", "resolve_access", "sweep"]
