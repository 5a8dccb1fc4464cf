"""Runs Python code in a fork of the warm interpreter, as `python script.py` would."""

from __future__ import annotations

import _thread
import atexit
import builtins
import contextlib
import ctypes
import gc
import os
import site
import sys
import time
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Callable, NoReturn  # noqa: UP035

from ringfence.guest.python import early_exit, endings
from ringfence.guest.signals import signal
from ringfence.platform import FORK_MUST_EXEC

# Variables that only a starting interpreter or loader reads.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "GLIBC_", "HOME")
_flush_c_streams = ctypes.PyDLL(None).fflush
_ours: dict[str, ModuleType] = {}
_inherited_modules = 0
_applied: dict[str, str] = {}
_REHEARSAL = b"""
def f(a: int, *b):
    return [str(c) for c in range(a) if c != 1.5]
assert f(2) == ["0", "1"], "text"
print(end="")
"""


def rehearse() -> None:
    """Go through a script's start and end with no effect, so that a real one finds it all warm."""
    scope = {"__name__": "rehearsal"}
    exec(compile(_REHEARSAL, "script.py", "exec", dont_inherit=True), scope)
    scope.clear()
    vars(ModuleType("rehearsal")).update(__loader__=SourceFileLoader("rehearsal", os.getcwd()))
    endings.flush()
    endings.flush_files()
    _flush_c_streams(None)
    gc.collect(1)


def freeze() -> None:
    """Ready this interpreter to be forked: hide ringfence's modules, and freeze the collector."""
    global _inherited_modules
    _hide_ours()
    # A module's globals must outlive its entry in sys.modules.
    freeze.main = sys.modules.pop("__main__")  # type: ignore[attr-defined]
    _inherited_modules = len(sys.modules)
    gc.collect()
    gc.freeze()


def import_late(name: str) -> ModuleType:
    """Import one of our modules after `freeze`. The first call must precede confinement."""
    if name not in _ours:
        sys.modules.update(_ours)
        try:
            __import__(name)
        finally:
            _hide_ours()
    return _ours[name]


def _hide_ours() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "ringfence"]:
        _ours[name] = sys.modules.pop(name)


def can_run_here(overrides: dict[str, str]) -> bool:
    """Whether this interpreter is what a new one would be, with this folder and environment."""
    if FORK_MUST_EXEC or sys.flags.no_site:
        return False
    if any(name.startswith(_READ_AT_START) for name in overrides):
        return False
    try:
        entries = os.listdir()
    except OSError:
        return True
    for entry in entries:
        if entry.endswith(".py"):
            if entry[:-3] in sys.modules:
                return False
        elif entry in sys.modules and os.path.exists(f"{entry}/__init__.py"):
            return False
    return True


def make_own(env: dict[str, str]) -> None:
    """Give this fork its environment and its own randomness. Only the first call is slow."""
    if not _applied:
        _reseed()
    for name, value in env.items() - _applied.items():
        os.environ[name] = _applied[name] = value
        if name == "TZ":
            time.tzset()


def prepare(path: str, source: bytes, env: dict[str, str], prelude: str) -> Callable[[], NoReturn]:
    make_own(env)
    _see_installed(env.get("RINGFENCE_PACKAGES"))
    sys.path[:0] = filter(None, [os.getcwd(), env.get("PYTHONPATH")])
    sys.argv = [path]
    sys.orig_argv = [sys.executable, path]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(
        __file__=path,
        __cached__=None,
        __annotations__={},
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prelude:
        exec(prelude, {"__name__": "ringfence_prelude"})
    return partial(_run, path, source)


def _see_installed(layer: str | None) -> None:
    """`layer` is the site folder of a private virtual environment, where a back end has one."""
    known = len(sys.path)
    if layer:
        sys.prefix = sys.exec_prefix = layer.rsplit("/", 3)[0]
        sys.executable = f"{sys.prefix}/bin/python"
        sys.path.append(layer)
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(layer)):
                if name.endswith(".pth") and name != "~host.pth":  # We have those packages.
                    site.addpackage(layer, name, None)
    elif site.ENABLE_USER_SITE and site.USER_SITE not in sys.path:
        site.addusersitepackages(set())
    else:
        return
    # What pip put there goes before the system's packages, as it would at a real start.
    first = next((n for n, path in enumerate(sys.path) if path.endswith("-packages")), known)
    sys.path[first:] = sys.path[known:] + sys.path[first:known]


def _reseed() -> None:
    modules = sys.modules
    for name in ("random", "numpy.random"):
        if name in modules:
            modules[name].seed()
    if "torch" in modules:
        modules["torch"].seed()
    if "tempfile" in modules:
        modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def _run(path: str, source: bytes) -> NoReturn:
    status = 0
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(sys.modules["__main__"]))
    except SystemExit as request:
        status = endings.exit_status(request.code)
    except BaseException as error:
        failure = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    else:
        _finish(0)
    try:
        # Outside the handler, so that a failing hook isn't chained to the failure.
        if "failure" in locals():
            status = endings.report(failure, status)
            del failure
    finally:
        _finish(status)


def _finish(status: int) -> NoReturn:
    """What the interpreter does on its way out, less the freeing of the inherited objects."""
    try:
        if "threading" in sys.modules:
            with contextlib.suppress(BaseException):
                sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        if not endings.flush():
            status = 120
        endings.flush_files()
        # Daemon threads still run, and would trip over what is taken away.
        if not _thread._count():
            _finalize_objects()
            endings.flush()
        _flush_c_streams(None)
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        if status == 0:  # A failure is explained from counters that only reaping completes.
            early_exit.leave()
    finally:
        os._exit(status & 0xFF)


def _finalize_objects() -> None:
    """Run the `__del__` of the script's own objects."""
    sys.last_value = sys.last_traceback = None
    sys.modules.pop("__main__", None)
    if len(sys.modules) > _inherited_modules and sys.path:
        for name, module in list(sys.modules.items())[_inherited_modules:]:
            file = type(module) is ModuleType and vars(module).get("__file__")
            if isinstance(file, str) and os.path.dirname(file) == sys.path[0]:
                del sys.modules[name]
        module = None  # type: ignore[assignment]
    # A full collection also empties the inherited free lists, a page fault for each entry.
    gc.collect(2 if gc.get_objects(2) else 1)
