"""Whether the `wasm` extra is installed, and how a worker finds it."""

import functools
import importlib.util
import os

from ringfence import state
from ringfence.backends import launching
from ringfence.backends.blueprint import Finding
from ringfence.backends.wasm.runtime import build
from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.platform import portable

_PACKAGES = {"wasmtime": "wasmtime", "componentize_py": "componentize-py"}
_PASSED = ("LD_LIBRARY_PATH",)


@functools.cache
def require() -> list[str]:
    """The folders that hold the extra's packages."""
    folders = []
    for module, package in _PACKAGES.items():
        if not (folder := _folder_of(module)):
            raise Unavailable(
                f"isolation: wasm needs the {package} package; run: {install_command('wasm')}"
            )
        folders.append(folder)
    return list(dict.fromkeys(folders))


def cache() -> str:
    return state.state_folder("wasm")


def command(role: str, folder: str) -> list[str]:
    """Starts a worker, which imports only from Python's folders and the extra's."""
    return [
        *launching.command("backends.wasm.worker.roles"),
        os.pathsep.join(require()),
        role,
        folder,
    ]


def variables() -> dict[str, str]:
    passed = {name: os.environ[name] for name in _PASSED if name in os.environ}
    return passed | portable.system_variables()


def findings() -> list[Finding]:
    from importlib import metadata

    install = install_command("wasm")
    found = [
        Finding(package, True, metadata.version(package))
        if _folder_of(module)
        else Finding(package, False, "not installed", f"Install the extra:\n{install}")
        for module, package in _PACKAGES.items()
    ]
    if all(each.ok for each in found):
        built = build.is_built(cache())
        found.append(Finding("python", True, "built" if built else "the first run builds it"))
    return found


def _folder_of(module: str) -> str:
    spec = importlib.util.find_spec(module)
    origin = spec and spec.origin
    return os.path.dirname(os.path.dirname(os.path.abspath(origin))) if origin else ""
