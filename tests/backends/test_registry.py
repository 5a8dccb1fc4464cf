"""Back ends from other distributions, which are really installed in a folder of the test's."""

import json
import os
import subprocess
import sys

import pytest

WORKING = """
from ringfence import Unavailable
from ringfence.backends.base import Backend, Finding, Launcher

class Bare(Launcher):
    enforced = dict.fromkeys(["files", "network", "non_root", "drop_capabilities", "seccomp"], "tiny")
    def command(self, guest): return list(guest.argv)

class Tiny(Backend):
    name, level = "tiny", "process"
    def launcher(self, policy):
        assert not policy.env
        if policy.cpus:
            raise Unavailable("cpus: tiny can't; leave it out")
        return Bare()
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
    assert site.run(backend="tiny", env={"A": "b"}).startswith("tiny tiny hi\n")
    assert site.run(backend="tiny", cpus=1).startswith("Unavailable: cpus: tiny can't")
    assert site.run(backend="tiny", isolation="container").startswith("Unavailable: isolation: ")
    assert 'did you mean "tiny"' in site.run(backend="tinny")


@pytest.mark.parametrize(
    ("unclaimed", "fields", "refused"),
    [
        ("files", {}, "backend"),
        ("network", {}, "host_network"),
        ("seccomp", {}, "seccomp"),
        ("", {"noexec": True}, "noexec"),
        ("", {"allow_hosts": ["example.com"]}, "allow_hosts"),
    ],
)
def test_what_its_launcher_does_not_claim_is_refused(site, unclaimed, fields, refused):
    site.install(f"{WORKING}Bare.enforced.pop({unclaimed!r}, None)")
    assert site.run(backend="tiny", **fields).startswith(f"Unavailable: {refused}: tiny can't")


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
