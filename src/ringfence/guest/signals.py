"""`signal` without the enums around every call, which cost each fork dozens of page faults."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import signal as signal
else:
    import _signal as signal

__all__ = ["signal"]
