"""The fork server's main script. It may run on an interpreter that hasn't ringfence installed."""

import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("it is too old")

# Only this package becomes importable, and not whatever is installed beside it.
package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [os.path.dirname(sys.path.pop(0))]

from ringfence.guest.fork_server import main  # noqa: E402

main()()
