"""The component's program. Its top level runs once, in the build; `run` starts from a snapshot."""

import atexit
import builtins
import contextlib
import gc
import importlib
import io
import linecache
import logging
import marshal
import os
import random
import signal
import sys
import tempfile
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

import bridges
import endings
import library
import ringfence_tools
import wit_world

OUT_OF_MEMORY = 256
# In the snapshot, these cost a run nothing.
_PRELOADED = """
    __future__ _colorize _strptime argparse array ast base64 binascii bisect cmath collections.abc
    copy csv dataclasses datetime decimal encodings.ascii encodings.latin_1 enum fractions functools
    hashlib heapq importlib.util itertools json math operator pathlib pprint re shutil site
    statistics string struct textwrap tokenize traceback typing unicodedata warnings
"""
_OURS = ("entry", "bridges", "endings", "library", "ringfence_tools", "__main__")
_REHEARSAL = b"""
def f(a: int, *b):
    return [str(c) for c in range(a) if c != 1.5]
assert f(2) == ["0", "1"], "text"
"""
_ballast = [bytes(1 << 20)]  # Freed on a MemoryError, to leave memory for reporting it.
_stdout: dict[bool, io.TextIOWrapper] = {}  # by whether it is buffered
_in_snapshot: set[str] = {"ringfence_tools"}
_hidden: list[object] = []  # A module's globals must outlive its entry in sys.modules.


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def rehearse(self) -> None:
        exec(compile(_REHEARSAL, "script.py", "exec", dont_inherit=True), {})
        os.environ.update(marshal.loads(marshal.dumps({"PATH": "/"})))
        random.seed()
        gc.collect()

    def run(self, order: str) -> int:
        try:
            return _finish(_execute(*_begin(**marshal.loads(order.encode("latin-1")))))
        except MemoryError:
            return OUT_OF_MEMORY
        except BaseException:  # The script has broken what its ending needs.
            return 1


def _execute(path: str, source: bytes, prelude: str) -> int:
    try:
        if prelude:
            exec(prelude, {"__name__": "ringfence_prelude"})
        exec(compile(source, path, "exec", dont_inherit=True), vars(sys.modules["__main__"]))
    except SystemExit as request:
        return int(endings.exit_status(request.code))
    except BaseException as error:
        _ballast.clear()
        failure = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    else:
        return 0
    if isinstance(failure, MemoryError):
        status = OUT_OF_MEMORY
    else:
        status = 128 + signal.SIGINT if isinstance(failure, KeyboardInterrupt) else 1
    return int(endings.report(failure, status))


def _begin(
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    source: bytes,
    prelude: str,
    tools: bool,
    cells: bool,
) -> tuple[str, bytes, str]:
    for name in _OURS:
        _hidden.append(sys.modules.pop(name, None))
    if tools:
        sys.modules["ringfence_tools"] = ringfence_tools
    os.environ.clear()
    os.environ.update(env)
    random.seed()
    vars(logging)["_startTime"] = time.time_ns()
    _restart_process_clock()
    with contextlib.suppress(OSError):
        os.chdir(cwd)
        _give_way(os.listdir())
    sys.path[:] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(":")), library.SOURCE]
    sys.argv, sys.orig_argv = argv, ["python", *argv]
    stdout = _stdout[not env.get("PYTHONUNBUFFERED")]
    vars(sys).update(stdout=stdout, __stdout__=stdout)
    path = argv[0]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(
        __file__=path,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    # The script may be in no folder, and then tracebacks get its lines from here.
    if not os.path.isfile(path):
        linecache.cache[path] = (lambda: importlib.util.decode_source(source),)  # type: ignore[attr-defined]
    if cells:
        vars(main)["open"] = bridges.open_for_kernel
        bridges.accept_interrupts()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return path, source, prelude


def _restart_process_clock() -> None:
    """The C library counts it from the start of the build. WASI has only the time that passed."""
    began = time.monotonic_ns()
    vars(time).update(
        process_time_ns=lambda: time.monotonic_ns() - began,
        process_time=lambda: (time.monotonic_ns() - began) / 1e9,
    )
    vars(os)["times"] = lambda: os.times_result((time.process_time(), 0, 0, 0, time.monotonic()))


def _give_way(entries: list[str]) -> None:
    """Drop each preloaded module that a module in the working folder shadows."""
    for entry in entries:
        name = entry.removesuffix(".py")
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.has_location and (name != entry or os.path.exists(f"{name}/__init__.py")):
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                _hidden.append(sys.modules.pop(loaded))


def _finish(status: int) -> int:
    atexit._run_exitfuncs()
    if not endings.flush():
        status = 120
    endings.flush_files()
    # Let go of the script's objects, so that their `__del__` runs.
    sys.last_value = sys.last_traceback = None
    sys.modules.pop("__main__", None)
    for name in [name for name in sys.modules if name not in _in_snapshot]:
        file = type(sys.modules[name]) is ModuleType and vars(sys.modules[name]).get("__file__")
        if isinstance(file, str) and not file.startswith(f"{library.SOURCE}/"):
            del sys.modules[name]
    gc.collect()
    endings.flush()
    return status


def _point_frozen_modules_at_their_source() -> None:
    """They assume the layout of an installed Python."""
    assumed, vars(sys)["_stdlib_dir"] = vars(sys)["_stdlib_dir"], library.SOURCE
    for module in sys.modules.values():
        if file := getattr(module, "__file__", None):
            module.__file__ = file.replace(assumed, library.SOURCE)


def _prepare_snapshot() -> None:
    library.export(os.path.join(os.path.dirname(__file__), "lib"))
    for name in _PRELOADED.split():
        importlib.import_module(name)
    _point_frozen_modules_at_their_source()
    bridges.install()
    vars(ringfence_tools)["_exchange"] = bridges.exchange
    _hidden.extend((sys.stdout, sys.stderr))
    _stdout.update({buffered: bridges.output(1, buffered) for buffered in (True, False)})
    vars(sys).update(dict.fromkeys(("stderr", "__stderr__"), bridges.output(2, False)))
    sys.dont_write_bytecode = True
    tempfile.tempdir = None
    os.environ.clear()
    sys.path_importer_cache.clear()
    linecache.clearcache()
    _in_snapshot.update(sys.modules)
    gc.collect()
    gc.freeze()


_prepare_snapshot()
