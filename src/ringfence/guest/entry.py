"""Runs `main` of the module that its first argument names.

The interpreter may not have ringfence installed.
"""

import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("it is too old")

# Only this package becomes importable, and not whatever is installed beside it.
here = os.path.dirname(__file__)
package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [os.path.dirname(here)]
sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(here)]

__import__("ringfence." + sys.argv[1], fromlist=["main"]).main()()
