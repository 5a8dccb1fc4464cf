"""Builds the Python component from what componentize-py ships, and compiles it, once."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from typing import Any

from ringfence import guest, imports
from ringfence.backends.wasm.runtime.cache import Cache
from ringfence.backends.wasm.runtime.terms import BuildError
from ringfence.extras import install_command
from ringfence.platform import CAN_REMOVE_MAPPED_FILES

CODE, LIBRARY = "code.cwasm", "lib"  # in an entry
_MAX_SIZE = 400 << 20  # a few versions
_LONGEST_BUILD = 1800
_HERE = os.path.dirname(os.path.abspath(__file__))
_GUEST = os.path.dirname(os.path.abspath(guest.__file__))
_SOURCES = {
    "endings.py": os.path.join(_GUEST, "python", "endings.py"),
    "ringfence_tools.py": os.path.join(_GUEST, "tools.py"),
    **{
        name: os.path.join(_HERE, "inside", name)
        for name in ("world.wit", "entry.py", "bridges.py", "library.py")
    },
}
_BUILDER = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as b; b.make(sys.argv[1])"


def is_built(folder: str) -> bool:
    return cache(folder).find(key()) is not None


def build(folder: str) -> str:
    """The folder that holds compiled Python and its library, made now if need be."""
    return cache(folder).get(key(), _make_apart)


def load(kind: Any, engine: object, entry: str) -> Any:
    """An entry's code, as a wasmtime module or component."""
    path = os.path.join(entry, CODE)
    if CAN_REMOVE_MAPPED_FILES:
        return kind.deserialize_file(engine, path)
    with open(path, "rb") as file:  # A mapped file could not be dropped from the cache.
        return kind.deserialize(engine, file.read())


def cache(folder: str) -> Cache:
    return Cache(folder, "python", _MAX_SIZE)


@functools.cache
def compiler_key() -> str:
    """Names all that decides what machine code a module becomes."""
    return _key("wasmtime", os.path.join(_HERE, "settings.py"))


@functools.cache
def key() -> str:
    return f"{compiler_key()}-{_key('componentize-py', *_SOURCES.values())}"


def _key(package: str, *paths: str) -> str:
    from importlib import metadata

    try:
        digest = hashlib.sha256(f"{sys.platform} {platform.machine()}".encode())
        for path in paths:
            with open(path, "rb") as file:
                digest.update(hashlib.sha256(file.read()).digest())
        return f"{metadata.version(package)}-{digest.hexdigest()[:12]}"
    except metadata.PackageNotFoundError:
        raise BuildError(f"{package} is missing; run: {install_command('wasm')}") from None


def _make_apart(entry: str) -> None:
    """Build in a separate process, since building takes much memory and leaves threads behind."""
    work = os.path.join(entry, "work")
    os.mkdir(work)
    names = ("SYSTEMROOT", "PROCESSOR_ARCHITECTURE", "LD_LIBRARY_PATH")
    kept = {name: os.environ[name] for name in names if name in os.environ}
    root = os.path.dirname(os.path.dirname(_GUEST))
    paths = imports.trusted(sys.path)
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-c", _BUILDER, entry, *paths, root],
            env=kept | dict.fromkeys(("TMPDIR", "TEMP", "TMP", "HOME"), work),
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LONGEST_BUILD,
        )
    except subprocess.TimeoutExpired:
        raise BuildError(f"building Python for wasm took over {_LONGEST_BUILD} s") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise BuildError(
            f"building Python for wasm failed with status {done.returncode}; it needs 2 GiB of "
            f"memory and 300 MiB in {os.path.dirname(entry)}\n{said}"
        )
    shutil.rmtree(work)


def make(entry: str) -> None:
    import componentize_py
    import wasmtime.component

    from ringfence.backends.wasm.runtime.settings import configuration

    program, output = (os.path.join(entry, "work", name) for name in ("program", "python.wasm"))
    os.mkdir(program)
    for name, path in _SOURCES.items():
        shutil.copyfile(path, os.path.join(program, name))
    componentize_py.componentize(
        wit_path=[os.path.join(program, "world.wit")],
        worlds=["python"],
        features=[],
        all_features=False,
        world_module=None,
        python_path=[program],
        module_worlds=[],
        app_name="entry",
        output_path=output,
        stub_wasi=False,
        import_interface_names=[],
        export_interface_names=[],
        full_names=False,
        intersect_world=None,
    )
    os.rename(os.path.join(program, LIBRARY), os.path.join(entry, LIBRARY))
    component = wasmtime.component.Component.from_file(wasmtime.Engine(configuration()), output)
    with open(os.path.join(entry, CODE), "wb") as file:
        file.write(component.serialize())
        file.flush()
        os.fsync(file.fileno())
