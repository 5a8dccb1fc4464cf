"""The back ends, and the choice between them."""

from ringfence.backends.registry import load, names
from ringfence.backends.selection import choose, prepare

__all__ = ["choose", "load", "names", "prepare"]
