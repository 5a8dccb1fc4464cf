"""Finds the host's programs that help with images. They run unconfined."""

import shutil

# Not the caller's PATH, which often leads into a project that sandboxes can write.
_FOLDERS = "/usr/bin:/usr/local/bin:/bin:/opt/homebrew/bin:/run/current-system/sw/bin"


def find(name: str) -> str | None:
    return shutil.which(name, path=_FOLDERS)
