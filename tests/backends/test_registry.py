"""Back ends from other distributions, which are really installed in a folder of the test's."""

import json
import os
import subprocess
import sys

import pytest

WORKING = """
import os
from ringfence import Unavailable
from ringfence.backends import selection
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.base import NO_NEEDS, Backend, Finding

class Borrowed(Blueprint):
    backend = "tiny"
    def __init__(self, real):
        self.real, self.cwd, self.python = real, real.cwd, real.python
        self.enforced = {**real.enforced, "files": "tiny"}
    def start(self, expected): return self.real.start(expected)
    def start_beside(self, other): return self.real.start_beside(other)
    def describe(self): return {}

class Tiny(Backend):
    name, level = "tiny", "process"
    def prepare(self, policy, needs=NO_NEEDS):
        if policy.cpus:
            raise Unavailable("cpus: tiny can't; leave it out")
        policy = policy.replace(backend="auto")
        return Borrowed(selection.choose(policy).prepare(policy, needs))
    def diagnose(self): return [Finding("size", True, "small")]
"""
RUN = """
import json, ringfence, sys
try:
    result = ringfence.run(["echo", "hi"], **json.loads(sys.argv[1]))
    print(result.backend, result.enforced.get("files"), result.stdout.strip())
except ringfence.RingfenceError as error:
    print(f"{type(error).__name__}: {error}")
print("scanned" if "importlib.metadata" in sys.modules else "", end="")
"""


class Site:
    def __init__(self, folder):
        self.folder = folder

    def install(self, source, name="tiny", project="tiny_box"):
        (self.folder / f"{project}.py").write_text(source)
        (info := self.folder / f"{project}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ringfence.backends]\n{name} = {project}:Tiny\n")

    def python(self, *arguments):
        env = {**os.environ, "PYTHONPATH": str(self.folder)}
        return subprocess.check_output([sys.executable, *arguments], env=env, text=True)

    def run(self, **fields):
        return self.python("-c", RUN, json.dumps(fields))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_registered_back_end_runs_by_name_and_is_held_to_the_policy(site):
    site.install(WORKING)
    assert site.run(backend="tiny").startswith("tiny tiny hi\n")
    assert site.run(backend="tiny", cpus=1).startswith("Unavailable: cpus: tiny can't")
    assert site.run(backend="tiny", isolation="container").startswith("Unavailable: isolation: ")
    assert 'did you mean "tiny"' in site.run(backend="tinny")


def test_auto_does_not_even_look_for_it(site):
    site.install(WORKING)
    assert site.run(backend="tiny").endswith("scanned")
    assert site.run().endswith(" hi\n")


@pytest.mark.parametrize("name", ["auto", "basic", "docker"])
def test_it_cannot_take_one_of_our_names(site, name):
    before = site.run(backend=name)
    site.install("raise SystemExit('imported')", name)
    assert site.run(backend=name) == before


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import absent_module", "No module named 'absent_module'"),
        ("raise SystemExit('no')", "SystemExit: no"),
        ("Tiny = 3", "not a subclass"),
        (WORKING + "Tiny.name = 'native'", 'named "native"'),
        (WORKING + "Tiny.level = 'huge'", 'level is "huge"'),
        (WORKING.replace("def diagnose", "def other"), "abstract"),
    ],
    ids=["import", "exit", "class", "name", "level", "method"],
)
def test_a_broken_one_says_whose_it_is_and_why(site, source, said):
    site.install(source)
    error = site.run(backend="tiny")
    assert error.startswith('Unavailable: backend: "tiny" from tiny_box is broken')
    assert said in error


def test_of_two_with_one_name_neither_runs(site):
    site.install(WORKING)
    site.install(WORKING, project="other_box")
    assert "registered by other_box and tiny_box; uninstall one" in site.run(backend="tiny")


def test_doctor_shows_them_and_survives_a_broken_one(site):
    site.install(WORKING)
    site.install("1 / 0", "wrecked", "wreck")
    report = json.loads(site.python("-m", "ringfence", "doctor", "--json"))
    tiny, wrecked = report["backends"][-2:]
    assert (tiny["available"], tiny["automatic"], tiny["enforced"]["files"]) == (
        True,
        False,
        "tiny",
    )
    assert not wrecked["available"]
    assert "ZeroDivisionError" in wrecked["problem"]
