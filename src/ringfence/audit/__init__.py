"""The audit log: what ran and what it asked for, as hash-chained JSON Lines."""

from ringfence.audit.place import locate
from ringfence.audit.recorder import Recorder

__all__ = ["Recorder", "locate"]
