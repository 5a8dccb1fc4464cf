"""Warns when two live sandboxes can write the same place, and so can reach each other."""

import os
import warnings
from collections.abc import Sequence

from ringfence.backends.access import within

_written: dict[str, Sequence[str]] = {}  # by sandbox


def claim(sandbox: str, paths: Sequence[str]) -> None:
    others = {path for theirs in _written.values() for path in theirs} if paths else ()
    for path in paths:
        if any(within(path, other) or within(other, path) for other in others):
            warnings.warn(
                f"two live sandboxes can both write {path!r}, so each can change what the other "
                'reads; give each its own folder, or use workspace_mode="overlay"',
                stacklevel=1,
            )
            break
    if paths:
        _written[sandbox] = paths


def release(sandbox: str) -> None:
    _written.pop(sandbox, None)


os.register_at_fork(after_in_child=_written.clear)
