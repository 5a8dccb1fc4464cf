"""How the start of a box fails."""

import contextlib
from collections.abc import Iterator

from ringfence.errors import SandboxError


@contextlib.contextmanager
def starting(*refusals: type[Exception]) -> Iterator[contextlib.ExitStack]:
    """Gives a stack that is unwound only on a failure.

    An `OSError`, or one of `refusals`, becomes a `SandboxError`.
    """
    expected: tuple[type[Exception], ...] = (OSError, *refusals)
    try:
        with contextlib.ExitStack() as undo:
            yield undo
            undo.pop_all()
    except expected as error:
        raise SandboxError(f"could not start a sandbox: {error}") from None
