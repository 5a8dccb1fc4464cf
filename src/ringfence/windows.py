"""What stands in for the ways to run something on Windows, where their modules can't be loaded."""

from ringfence import backends
from ringfence.policy import Policy


def refuse(*arguments: object, **keywords: object) -> None:
    """No sandbox runs on Windows itself."""
    backends.choose(Policy())  # It raises, and says what can be used.


class Absent:
    """No sandbox runs on Windows itself."""

    __init__ = refuse
    open = staticmethod(refuse)
