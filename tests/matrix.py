"""Runs the shared tests, which are those that use the `backend` fixture, on each back end.

    pytest --backend landlock tests/sandbox     one back end; the option can be repeated
    pytest --backend all -m shared              every back end, and no test that needs none
    pytest --backend docker -m shared --share 8  the essential tests, and one in 8 of the others

`basic` and `none` confine nothing, so they get only the tests marked `harmless`. So does `seatbelt`,
as the others lean on Linux. Most lean on a shell too, so `wasm` gets only those in `cases/wasm.toml`,
and only when it is named.

RINGFENCE_TEST_ROTATION, a number, picks the share. N numbers in a row give every test its turn.
"""

import functools
import os
import re
import shutil
import tomllib
import zlib
from pathlib import Path

import pytest

import ringfence
from ringfence import policy, state
from ringfence.sandbox import pool

CONFINING = ("native", "landlock", "bubblewrap", "firejail")
UNCONFINED = ("basic", "none")
LINUX = CONFINING + UNCONFINED
ENGINES = ("docker", "podman", "gvisor", "qemu")
SERVED = ("e2b",)  # `conftest.py` starts a `ringfence serve` for it.
_ROTATING = LINUX[1:] + ENGINES + SERVED  # The others get all of their tests, whatever the share.
_WASM_CACHE = os.path.join(state.state_root(), "wasm")  # before the tests get a state folder
_CASES = Path(__file__).parent / "cases"
ON_WASM = set(tomllib.loads((_CASES / "wasm.toml").read_text())["tests"])
ESSENTIAL = tomllib.loads((_CASES / "essential.toml").read_text())["essential"]


def pytest_addoption(parser):
    help = "run the shared tests on this back end, or on `all` (default: the one that auto picks)"
    parser.addoption("--backend", action="append", default=[], metavar="NAME", help=help)
    help = "beyond native and wasm, run one in N of the shared tests that aren't essential"
    parser.addoption("--share", type=int, default=1, metavar="N", help=help)


def pytest_configure(config):
    for line in (
        "shared: runs on each back end (set on every test that uses the `backend` fixture)",
        "harmless: can do no harm with no confinement, so it runs on basic and none too",
        "once: needs a sandbox, but of any back end, so it isn't shared",
        "only(*backends): is about a mechanism that only these back ends have",
    ):
        config.addinivalue_line("markers", line)


def chosen(config):
    names = config.getoption("backend") or [automatic()]
    return list(
        dict.fromkeys(each for name in names for each in (LINUX if name == "all" else [name]))
    )


@functools.cache
def automatic():
    from ringfence.backends import selection

    return selection.choose(ringfence.Policy()).name


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and "backend" not in re.findall(r"\w+", str(given)):
        names = [pytest.param(name, marks=pytest.mark.shared) for name in chosen(metafunc.config)]
        names = ["auto"] if metafunc.definition.get_closest_marker("once") else names
        metafunc.parametrize("backend", names, indirect=True, ids=lambda name: f"@{name}")


def backend_of(item):
    return item.callspec.params["backend"] if item.get_closest_marker("shared") else None


def time_for(backend):
    """Limits in which a heavy program, such as pip, ends on `backend`. qemu may be emulating."""
    return {"timeout": 240, "cpu_time": 240} if backend == "qemu" else {}


def applies(item, backend):
    lists = [mark.args for mark in item.iter_markers("only")]
    if not all(backend in names for names in lists):
        return False
    if backend == "wasm":
        return bool(lists) or not ON_WASM.isdisjoint(names_of(item))
    if backend == "firejail" and os.geteuid() and item.get_closest_marker("offline"):
        return False  # In the user namespace that those need, it isn't setuid.
    if backend in UNCONFINED or (backend == "seatbelt" and not lists):
        return bool(item.get_closest_marker("harmless"))
    return True


def is_essential(item, backend):
    """Whether the test is in every share."""
    if item.get_closest_marker("only"):
        return True
    if backend not in LINUX and "needs" in item.callspec.params.get("case", ()):
        return False  # A big program, such as the JVM, takes long on an engine.
    names = names_of(item) | {item.nodeid.removeprefix("tests/").partition("::")[0]}
    return any(
        backend in entry["backends"] and not names.isdisjoint(entry["tests"]) for entry in ESSENTIAL
    )


def is_in_share(item, backend, share):
    """Each back end gets another part, so that one run covers many tests between them."""
    if backend not in _ROTATING or is_essential(item, backend):
        return True
    rotation = int(os.environ.get("RINGFENCE_TEST_ROTATION", 0))
    name = max(names_of(item), key=len)
    return (zlib.crc32(name.encode()) + _ROTATING.index(backend) + rotation) % share == 0


def names_of(item):
    """How the files in `cases/` may name a test: as a whole, or with its parameters."""
    whole = item.nodeid.removeprefix("tests/").partition("[")[0]
    case = re.sub(f"@{backend_of(item)}-?", "", item.callspec.id).rstrip("-")
    return {whole, f"{whole}[{case}]"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    share = config.getoption("share")
    items[:] = [
        item
        for item in items
        if not (name := backend_of(item))
        or (applies(item, name) and is_in_share(item, name, share))
    ]


def spares_are_wasted(item, backend):
    """A spare that no test uses is dropped when the test ends, and on some back ends it costs much.

    So a share runs without the pool there, but for the pool's own tests, and for the engines' tests
    that rotate.
    """
    if item.config.getoption("share") == 1 or "pool" in item.nodeid:
        return False
    return backend in LINUX[2:] or (backend in ENGINES + SERVED and is_essential(item, backend))


def provide_wasm_python():
    """The build is slow, so it is kept where ringfence keeps it, and the tests get a copy."""
    from ringfence.backends.wasm.runtime import build

    entry, folder = build.build(_WASM_CACHE), state.state_folder("wasm")
    if not build.is_built(folder):
        shutil.copytree(entry, os.path.join(folder, os.path.relpath(entry, _WASM_CACHE)))
    return folder


@functools.cache
def problem_with(name):
    try:
        if name == "wasm":
            ringfence.Sandbox(backend=name).close()  # It names a missing extra.
            provide_wasm_python()
        ringfence.run(["python", "-V"] if name == "wasm" else ["true"], backend=name).check()
        pool.drain()  # Its spare would be taken for the first test's.
    except (ringfence.RingfenceError, ImportError) as error:
        return f"{name} can't run here: {error}"
    return None


def preamble(backend):
    """Python that does for a child process what the `backend` fixture does for this one."""
    return (
        f"import ringfence.policy as _m; _m._DEFAULT = _m._DEFAULT.replace(backend={backend!r})\n"
    )


@pytest.fixture
def backend(request, monkeypatch):
    """The back end's name. Every policy that this process makes during the test defaults to it."""
    name = request.param
    if problem := problem_with(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
    monkeypatch.setattr(policy, "_DEFAULT", policy._DEFAULT.replace(backend=name))
    if spares_are_wasted(request.node, name):
        monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    return name
