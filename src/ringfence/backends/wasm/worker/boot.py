"""The main script of a worker, and of the template that workers are forked from."""

import os
import sys

sys.path += sys.argv[1].split(os.pathsep)
# The package's own `__init__` would import much that a worker has no use for.
package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [os.path.normpath(f"{__file__}/../../../..")]

from ringfence.backends.wasm.worker.roles import main  # noqa: E402

main(sys.argv[2], sys.argv[3], int(sys.argv[4]))
