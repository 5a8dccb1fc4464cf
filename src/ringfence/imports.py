"""Keeps ringfence's imports on the host out of the folders that a sandbox writes.

Such a folder is often on `sys.path`: as the working folder, the script's, or an editable install.
Most of our imports come late, and a `hashlib.py` left there would run outside the sandbox. The
caller's own imports from that folder go on working.
"""

import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # Until this has run, each import may come from a workspace.
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType, ModuleType

_PACKAGE = os.path.join(os.path.dirname(__file__), "")
_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_ENTRY_POINTS = os.path.join(_LIBRARY, "importlib", "metadata", "")
_INSTALLED = {"site-packages", "dist-packages"}
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)

_last_guarded: object = None


class _GuardedFinder(machinery.FileFinder):
    """The finder of one entry of `sys.path`. It finds nothing for imports by ringfence."""

    def find_spec(
        self, fullname: str, target: "ModuleType | None" = None
    ) -> machinery.ModuleSpec | None:
        found = super().find_spec(fullname, target)
        return None if found and _is_for_us(sys._getframe(1)) else found


def guard(folders: "Iterable[str]") -> None:
    """From now on, import nothing of ours from the entries of `sys.path` within these folders."""
    global _last_guarded
    folders, here = tuple(folders), _working_folder()
    if not folders or _last_guarded == (situation := (folders, here, tuple(sys.path))):
        return
    tops = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
    for entry in sys.path:
        entry = entry or here
        if not (entry and isinstance(entry, str)) or _is_installation(entry):
            continue
        if os.path.join(os.path.realpath(entry), "").startswith(tops) and not os.path.isfile(entry):
            sys.path_importer_cache[entry] = _GuardedFinder(entry, *_LOADERS)
    _last_guarded = situation


def guard_working_folder() -> None:
    """Guard the command's default workspace, where an earlier run may have left modules."""
    here = _working_folder()
    # The home folder, and those above it, hold installations of every shape.
    home = os.path.join(os.path.realpath(os.path.expanduser("~")), "")
    if here and not home.startswith(os.path.join(here, "")):
        guard([here])


def trusted(entries: "Iterable[object]") -> list[str]:
    """Those entries of a search path that a Python process of ours on the host may use."""
    here = _working_folder()
    return [
        entry
        for entry in entries
        if isinstance(entry, str)
        and os.path.isabs(entry)
        and not isinstance(sys.path_importer_cache.get(os.path.normpath(entry)), _GuardedFinder)
        and (_is_installation(entry) or os.path.realpath(entry) != here)
    ]


def trusted_variable() -> str:
    """`PYTHONPATH` for a Python process of ours on the host."""
    return os.pathsep.join(trusted(os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _is_installation(entry: str) -> bool:
    """Whether Python, ringfence or its dependencies are installed there."""
    entry = os.path.abspath(entry)
    return (
        os.path.basename(entry) in _INSTALLED
        or os.path.join(entry, "").startswith(_LIBRARY)
        or os.path.join(entry, "ringfence", "") == _PACKAGE
    )


def _is_for_us(frame: "FrameType | None") -> bool:
    """Whether the nearest code on the stack that is no library is ringfence's."""
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE):
            return True
        is_library = file.startswith((_LIBRARY, "<frozen ")) or _INSTALLED & {*file.split(os.sep)}
        is_plug_in = file.startswith(_ENTRY_POINTS) and frame.f_code.co_name == "load"
        if not is_library or is_plug_in:  # The user installed that back end.
            return False
        frame = frame.f_back
    return False
