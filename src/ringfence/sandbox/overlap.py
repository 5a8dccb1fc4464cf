"""Warns when two live sandboxes can write the same place, and so can reach each other."""

import warnings
from collections.abc import Sequence

from ringfence.paths import within
from ringfence.platform import portable

_written: dict[object, tuple[str, Sequence[str]]] = {}  # each box's sandbox, and its paths


def claim(box: object, sandbox: str, paths: Sequence[str]) -> None:
    if not paths:
        return

    others = {path for owner, theirs in _written.values() if owner != sandbox for path in theirs}
    for path in paths:
        if any(within(path, other) or within(other, path) for other in others):
            warnings.warn(
                f"two live sandboxes can both write {path!r}, so each can change what the other "
                'reads; give each its own folder, or use workspace_mode="overlay"',
                stacklevel=1,
            )
            break
    _written[box] = sandbox, paths


def release(box: object) -> None:
    _written.pop(box, None)


portable.after_fork(_written.clear)
