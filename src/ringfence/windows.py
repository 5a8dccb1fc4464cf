"""What stands in for the ways to run something on Windows, where their modules can't be loaded."""

from typing import NoReturn

from ringfence.errors import Unavailable


def refuse(*arguments: object, **keywords: object) -> NoReturn:
    """No sandbox runs on Windows itself."""
    raise Unavailable(
        "backend: none runs on Windows itself; use WSL 2 (`wsl --install`), "
        "and install ringfence inside it"
    )


class Absent:
    """No sandbox runs on Windows itself."""

    __init__ = refuse
    open = staticmethod(refuse)
