"""Finds the programs that back ends run on the host, such as bwrap, runsc and QEMU."""

import os
from typing import NamedTuple

from ringfence.backends.blueprint import Finding
from ringfence.errors import Unavailable

# Not the caller's PATH, which often leads into a project that sandboxes can write.
FOLDERS = [
    "/usr/bin",
    "/usr/local/bin",
    "/bin",
    "/run/wrappers/bin",
    "/run/current-system/sw/bin",
]


def find(name: str) -> str:
    """The program's path, or "" if it is not installed."""
    paths = (f"{folder}/{name}" for folder in FOLDERS)
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), "")


class Program(NamedTuple):
    """A program without which a back end can't work."""

    name: str
    how_to_install: str

    @classmethod
    def from_package(cls, name: str, package: str) -> "Program":
        return cls(name, f"Run `sudo apt install {package}`, or the like for your distribution.")

    def find(self) -> str:
        return find(self.name)

    def require(self) -> str:
        """Its path. Raises `Unavailable` if it is not installed."""
        if not (path := self.find()):
            raise Unavailable(f"backend: {self.name} is not installed. {self.how_to_install}")
        return path

    def finding(self) -> Finding:
        """Its line in `ringfence doctor`."""
        if path := self.find():
            return Finding(self.name, True, path)
        return Finding(self.name, False, "not installed", self.how_to_install)
