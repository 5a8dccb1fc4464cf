"""`python -m ringfence`."""

import os
import sys

if __name__ == "__main__":
    # Python put the working folder first, where a sandbox may have left a `click.py`.
    with_folder = not sys.flags.safe_path and os.path.isdir(sys.path[0])
    if with_folder and os.path.samefile(sys.path[0], os.curdir):
        del sys.path[0]
    from ringfence.cli import main

    main()
