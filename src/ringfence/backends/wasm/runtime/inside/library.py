"""Copies the standard library out of the builder, with its bytecode, while the build runs."""

import importlib.util
import marshal
import os

SOURCE = "/python"
# These need a screen, a compiler or a subprocess.
_LEFT_OUT = ("idlelib", "tkinter", "turtle", "ensurepip", "config-", "site-packages", "__pycache__")
_NEVER_STALE = (1).to_bytes(4, "little") + bytes(8)


def export(target: str) -> None:
    for folder, folders, files in os.walk(SOURCE):
        folders[:] = [name for name in folders if not name.startswith(_LEFT_OUT)]
        copy = target + folder.removeprefix(SOURCE)
        os.makedirs(f"{copy}/__pycache__")
        for name in files:
            if name.startswith(_LEFT_OUT):
                continue
            with open(f"{folder}/{name}", "rb") as file:
                content = file.read()
            _write(f"{copy}/{name}", content)
            if name.endswith(".py"):
                code = compile(content, f"{folder}/{name}", "exec", dont_inherit=True)
                compiled = importlib.util.MAGIC_NUMBER + _NEVER_STALE + marshal.dumps(code)
                _write(importlib.util.cache_from_source(f"{copy}/{name}"), compiled)


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
