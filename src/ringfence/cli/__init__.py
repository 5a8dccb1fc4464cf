"""The command line. Each command is a module of that name, which exposes `command`."""

from ringfence.cli.entry import main

__all__ = ["main"]
