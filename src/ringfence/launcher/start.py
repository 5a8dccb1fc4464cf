"""The main script of `launcher.direct`. Its interpreter may not have ringfence installed."""

import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("it is too old")

package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [os.path.dirname(sys.path.pop(0))]

from ringfence.launcher.direct import main  # noqa: E402

main()()
