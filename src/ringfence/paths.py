"""Compares absolute, normalised paths as text. Nothing here looks at a disk."""

from collections.abc import Container


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder`, or lies beneath it."""
    return path.startswith(folder) and (
        len(path) == len(folder) or folder[-1:] == "/" or path[len(folder)] == "/"
    )


def nearest(path: str, among: Container[str]) -> str:
    """The deepest path of `among` that contains `path`, or "". The root never counts."""
    while path and path not in among:
        path = path.rpartition("/")[0]
    return path
