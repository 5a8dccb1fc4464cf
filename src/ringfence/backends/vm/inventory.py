"""Run on the host: lists the files that this Python needs in order to be a machine's init."""

from __future__ import annotations

import ctypes
import marshal
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from ringfence.backends.vm import init


class _Library(ctypes.Structure):
    """The start of the loader's `struct link_map`."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def main() -> NoReturn:
    init.warm_up()
    paths = {path for path in _paths() if os.path.isabs(path) and os.path.exists(path)}
    os.write(1, b"\n")  # A start-up hook may have printed.
    print(marshal.dumps(sorted(paths), 2).hex(), flush=True)
    os._exit(0)


def _paths() -> Iterator[str]:
    yield from (sys.executable, f"{sys.prefix}/pyvenv.cfg", "/etc/ld.so.cache")
    for module in list(sys.modules.values()):
        for name in ("__file__", "__cached__"):
            yield getattr(module, "__dict__", {}).get(name) or ""
    for folder in sys.path:
        yield folder
        if os.path.isdir(folder):
            yield from (f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".pth"))
    # The loader knows each library by the name it looked for, which is often that of a link.
    address = ctypes.CDLL(None)._handle
    while address:
        library = _Library.from_address(address)
        yield os.fsdecode(library.name or b"")
        address = library.next
    with open("/proc/self/maps", "rb") as maps:
        yield from (os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1]) for line in maps)
