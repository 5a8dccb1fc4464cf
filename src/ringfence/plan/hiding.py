"""The part of a supervisor's plan that keeps hidden paths in place, and unchanged for git."""

import os
from typing import Any

from ringfence.git.shown import INDEX
from ringfence.paths import nearest
from ringfence.plan.access import Access


def plan(access: Access) -> dict[str, Any]:
    """The arguments of the supervisor's `Immovable` and `Indexes`."""
    modes = dict[str, str](access.grants)

    def around(path: str) -> str | None:
        return modes.get(nearest(os.path.dirname(path), modes))

    hidden = {*access.hidden, *access.withheld} - modes.keys()
    return {
        "immovable": {
            os.fsencode(path): (path in hidden, mode == "overlay")
            for path in sorted({*hidden, *modes})
            if (mode := around(path)) in ("overlay", "write")
        },
        "indexes": {
            os.fsencode(file.path): (file.skipped, around(file.path) == "overlay")
            for file in access.git_files
            if file.kind == INDEX
        },
    }
