"""Where a log's files are."""

import os
from functools import lru_cache

from ringfence.state import state_folder, state_root

OLDER_FILES = 9


def locate(where: str | os.PathLike[str] | bool) -> str:
    """The file that a policy's `audit` value stands for."""
    if isinstance(where, bool) or where == "default":
        return _default(state_root(), os.geteuid())
    path = os.fspath(where)
    return path if path.startswith("/") else os.path.abspath(os.path.expanduser(path))


@lru_cache(maxsize=4)
def _default(root: str, user: int) -> str:
    # The arguments are what the answer depends on; finding it takes a dozen system calls.
    return os.path.join(state_folder("audit"), "audit.jsonl")


def generations(path: str) -> list[str]:
    """The names that the log's files can have, oldest first."""
    return [*(f"{path}.{age}" for age in range(OLDER_FILES, 0, -1)), path]
