"""Runs the shared tests, which are those that use the `backend` fixture, on each back end.

    pytest --backend landlock tests/sandbox     one back end; the option can be repeated
    pytest --backend all -m shared              every back end, and no test that needs none

`basic` and `none` confine nothing, so they get only the tests marked `harmless`. So does `seatbelt`,
as the others lean on Linux. Most lean on a shell too, so `wasm` gets only those in `cases/wasm.toml`,
and only when it is named.
"""

import collections
import functools
import itertools
import os
import re
import shutil
import tomllib
import zlib
from pathlib import Path

import pytest

import ringfence
from ringfence import state
from ringfence.policy import model

CONFINING = ("native", "landlock", "bubblewrap", "firejail")
UNCONFINED = ("basic", "none")
LINUX = CONFINING + UNCONFINED
ENGINES = ("docker", "podman", "gvisor", "qemu")  # `.ci/test-NAME` starts each, and names it.
SERVED = ("e2b",)  # `conftest.py` starts a `ringfence serve` for it.
_ESSENTIAL = ("test_verify.py", "test_ordinary.py", "test_privilege.py")
_WASM_CACHE = os.path.join(state.state_root(), "wasm")  # before the tests get a state folder
_GAP_FILES = sorted(Path(__file__).parent.glob("cases/gaps*.toml"), key=lambda path: path.stem)
GAPS = [gap for path in _GAP_FILES for gap in tomllib.loads(path.read_text()).get("gap", [])]
ON_WASM = set(tomllib.loads((Path(__file__).parent / "cases/wasm.toml").read_text())["tests"])


def pytest_addoption(parser):
    help = "run the shared tests on this back end, or on `all` (default: the one that auto picks)"
    parser.addoption("--backend", action="append", default=[], metavar="NAME", help=help)
    help = "beyond native, run one in N of the shared tests that aren't essential"
    parser.addoption("--thin", type=int, default=1, metavar="N", help=help)


def pytest_configure(config):
    for line in (
        "shared: runs on each back end (set on every test that uses the `backend` fixture)",
        "harmless: can do no harm with no confinement, so it runs on basic and none too",
        "once: needs a sandbox, but of any back end, so it isn't shared",
        "sampled: its cases vary only the caller's side, so slow back ends get one in four",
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


def is_sampled(item):
    return item.get_closest_marker("sampled") and backend_of(item) not in (
        None,
        "native",
        "landlock",
        "wasm",
    )


def survives_thinning(item, share):
    """Each back end gets another part, so that between them they get all."""
    backend = backend_of(item)
    if backend not in LINUX[1:] or item.get_closest_marker("only") or item.path.name in _ESSENTIAL:
        return True
    if backend == "landlock" and item.path.name == "test_limits.py":
        return True
    return (zlib.crc32(item.originalname.encode()) + LINUX.index(backend)) % share == 0


def names_of(item):
    """How `gaps.toml` may name a test: as a whole, or with its parameters."""
    whole = item.nodeid.removeprefix("tests/").partition("[")[0]
    case = re.sub(f"@{backend_of(item)}-?", "", item.callspec.id).rstrip("-")
    return {whole, f"{whole}[{case}]"}


def gap_for(backend, kind, names):
    """The gap of this back end, for this user, that has one of `names` among its tests or probes."""
    caller = "root" if os.geteuid() == 0 else "user"
    for gap in GAPS:
        is_ours = backend in gap["backends"] and gap.get("caller", caller) == caller
        if is_ours and not names.isdisjoint(gap.get(kind, ())):
            return gap
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not (name := backend_of(item)) or applies(item, name)]
    items[:] = [item for item in items if survives_thinning(item, config.getoption("thin"))]
    turns = collections.defaultdict(itertools.count)
    items[:] = [
        item
        for item in items
        if not is_sampled(item) or next(turns[item.function, backend_of(item)]) % 4 == 0
    ]
    for item in items:
        if (name := backend_of(item)) and (gap := gap_for(name, "tests", names_of(item))):
            # Strict, so that a gap that has closed must leave the manual.
            item.add_marker(pytest.mark.xfail(reason=gap["reason"], strict=not gap.get("varies")))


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
    except (ringfence.RingfenceError, ImportError) as error:
        return f"{name} can't run here: {error}"
    return None


def preamble(backend):
    """Python that does for a child process what the `backend` fixture does for this one."""
    return f"import ringfence.policy.model as _m; _m._DEFAULT = _m._DEFAULT.replace(backend={backend!r})\n"


@pytest.fixture
def backend(request, monkeypatch):
    """The back end's name. Every policy that this process makes during the test defaults to it."""
    name = request.param
    if problem := problem_with(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
    monkeypatch.setattr(model, "_DEFAULT", model._DEFAULT.replace(backend=name))
    if (
        name in LINUX[2:]
        and request.config.getoption("thin") > 1
        and "pool" not in request.node.nodeid
    ):
        # Each spare starts an interpreter there, and is dropped when the test ends.
        monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    return name
