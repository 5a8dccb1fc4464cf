"""The main script of the porter and of the lodger. Its argument names the module."""

import os
import sys

# Only this package becomes importable, and not whatever is installed beside it.
here = os.path.dirname(__file__)
package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [os.path.dirname(os.path.dirname(here))]
sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(here)]

__import__(f"ringfence.launcher.{sys.argv[1]}", fromlist=["main"]).main()()
