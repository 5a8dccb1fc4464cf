"""`restricted=True`: Python that RestrictedPython has checked and rewritten. Not a boundary.

The caller's process only parses the code (`check`) and rewrites its tree (`dialect`). The tree
travels inside an ordinary program (`carrier`), with the `guards` that it calls and a `runtime`, so
the interpreter inside needs no package and may be another version.
"""

from __future__ import annotations

from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.result import Denial
from ringfence.rules.restricted import carrier
from ringfence.rules.restricted.check import check


def restrict(code: str, modules: tuple[str, ...], earlier: set[str] | None) -> str | Denial:
    """A program to run in place of `code`, or why there is none.

    `earlier` is None for a script. For a cell it has the refused builtins whose names earlier
    cells took for their own, and this cell's are added.
    """
    settings = _settings(modules)
    checked = check(code, modules, None if earlier is None else sorted(earlier))
    if isinstance(checked, Denial):
        return checked
    if earlier is None:
        return carrier.for_script(checked.packed, settings)
    earlier.update(checked.shadowed)
    return carrier.for_cell(checked.packed, checked.awaits)


def prelude(modules: tuple[str, ...]) -> str:
    """What an interpreter must run before its first restricted cell."""
    return carrier.for_interpreter(_settings(modules))


def _settings(modules: tuple[str, ...]) -> object:
    try:
        from ringfence.rules.restricted.dialect import INSPECT_ATTRIBUTES
    except ImportError as error:
        raise Unavailable(
            f"restricted: it needs RestrictedPython ({error}); run: {install_command('restricted')}"
        ) from None
    return modules, sorted(INSPECT_ATTRIBUTES)
