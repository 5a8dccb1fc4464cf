"""Runs the shared tests, which are those that use the `backend` fixture, on each back end.

    pytest --backend landlock tests/sandbox     one back end; the option can be repeated
    pytest --backend all -m shared              every back end, and no test that needs none

`basic` and `none` confine nothing, so they get only the tests marked `harmless`.
"""

import functools
import os
import re
import tomllib
from pathlib import Path

import pytest

import ringfence
from ringfence.policy import model

CONFINING = ("native", "landlock", "bubblewrap", "firejail")
UNCONFINED = ("basic", "none")
LINUX = CONFINING + UNCONFINED
GAPS = tomllib.loads((Path(__file__).parent / "cases/gaps.toml").read_text()).get("gap", [])


def pytest_addoption(parser):
    help = "run the shared tests on this back end, or on `all` (default: the one that auto picks)"
    parser.addoption("--backend", action="append", default=[], metavar="NAME", help=help)


def pytest_configure(config):
    for line in (
        "shared: runs on each back end (set on every test that uses the `backend` fixture)",
        "harmless: can do no harm with no confinement, so it runs on basic and none too",
        "only(*backends): is about a mechanism that only these back ends have",
    ):
        config.addinivalue_line("markers", line)


def chosen(config):
    names = config.getoption("backend") or [automatic()]
    return list(LINUX) if "all" in names else list(dict.fromkeys(names))


@functools.cache
def automatic():
    from ringfence import backends

    return backends.choose(ringfence.Policy()).name


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and "backend" not in re.findall(r"\w+", str(given)):
        names = [pytest.param(name, marks=pytest.mark.shared) for name in chosen(metafunc.config)]
        metafunc.parametrize("backend", names, indirect=True, ids=lambda name: f"@{name}")


def backend_of(item):
    return item.callspec.params["backend"] if item.get_closest_marker("shared") else None


def applies(item, backend):
    only = item.get_closest_marker("only")
    if only and backend not in only.args:
        return False
    return backend not in UNCONFINED or bool(item.get_closest_marker("harmless"))


def names_of(item):
    """How `gaps.toml` may name a test: as a whole, or with its parameters."""
    whole = item.nodeid.removeprefix("tests/").partition("[")[0]
    return {whole, f"{whole}[{re.sub(r'@[a-z]+-?', '', item.callspec.id, count=1).rstrip('-')}]"}


def gap_for(backend, names):
    for gap in GAPS:
        if backend in gap["backends"] and not names.isdisjoint(gap["tests"]):
            return gap
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not (name := backend_of(item)) or applies(item, name)]
    for item in items:
        if (name := backend_of(item)) and (gap := gap_for(name, names_of(item))):
            # Strict, so that a gap that has closed must leave the manual.
            item.add_marker(pytest.mark.xfail(reason=gap["reason"], strict=True))


@functools.cache
def problem_with(name):
    try:
        ringfence.run(["true"], backend=name).check()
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
    return name
