"""A link that leaves the tree comes out of a sandbox only by name, in a commit and a download."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Sandbox
from ringfence.safefs.tree import LINK, FileState
from ringfence.workspace import links
from ringfence.workspace.edits import Edit

PYTHON = os.path.realpath(sys.executable)


def held_back(root, new, protected=lambda path: False):
    edits = [Edit(path, None, FileState(LINK, content=str(text))) for path, text in new.items()]
    links.hold_back(edits, str(root), protected)
    return {edit.path for edit in edits if edit.protected}


@pytest.mark.parametrize(
    ("new", "held"),
    [
        ({"a": "src/c.txt", "src/b": "../a", "c": "src/../b.txt", "d": "missing", "e": "e"}, ""),
        ({"a": "../project/a.txt", "b": "{root}/src", "c": "."}, ""),
        (
            {"a": "..", "b": "/", "c": "../project2/x", "d": "{root}/../x", "e": "/proc/self/cwd"},
            "abcde",
        ),
        ({"a": "b", "b": "c/x", "c": "/etc"}, "abc"),
        ({"a": "src/deep/up/../x", "src/deep/up": "../.."}, "a"),
        ({"a": "down/../../x", "down": "src/deep"}, "a"),
        (
            {"a": ".env", "b": ".git/config", "c": ".git", "d": ".aws/x", "e": ".env.example"},
            "abcd",
        ),
    ],
)
def test_a_link_is_judged_by_where_it_leads(project, new, held):
    new = {path: text.format(root=project.path) for path, text in new.items()}
    assert held_back(project.path, new) == set(held)


def test_the_hosts_own_links_count(project):
    project.sh("ln -s /etc data; ln -s later/../secret planted")
    assert held_back(project.path, {"a": "data/passwd", "b": "link"}) == {"a"}
    assert held_back(project.path, {"later": "src", "top": "."}) == set()
    assert held_back(project.path, {"later": ".", "top": "."}) == {"later"}


def test_only_a_virtual_environments_link_to_a_real_interpreter_may_leave(project, tmp_path):
    project.sh("mkdir -p env/bin plain/bin; touch env/pyvenv.cfg")
    (tmp_path / "python").write_text("the user's notes")
    (tmp_path / "python").chmod(0o755)
    assert held_back(project.path, {"env/bin/python": PYTHON, "env/bin/python3": "python"}) == set()
    for path, text in [
        ("plain/bin/python", PYTHON),
        ("env/bin/pip", PYTHON),
        ("env/bin/python", "/bin/sh"),
        ("env/bin/python", "/proc/self/exe"),
        ("env/bin/python", tmp_path / "python"),
        ("env/bin/python", tmp_path / "bin/python"),
    ]:
        assert held_back(project.path, {path: text}) == {path}


PLACES = st.sampled_from(["a", "b", "c", "d/a", "d/b", "d/e/a"])
TEXTS = st.lists(st.sampled_from([*"abcde", "..", "..", "."]), min_size=1, max_size=4).map("/".join)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(PLACES, TEXTS, max_size=4), max_size=3))
def test_no_series_of_commits_leaves_a_link_that_the_kernel_follows_out(commits):
    with tempfile.TemporaryDirectory() as top:
        root = Path(os.path.realpath(top), "root")
        (root / "d/e").mkdir(parents=True)
        made = []
        for new in commits:
            new = {path: text for path, text in new.items() if root / path not in made}
            for path in set(new) - held_back(root, new):
                (root / path).symlink_to(new[path])
                made.append(root / path)
            assert all(link.resolve().is_relative_to(root) for link in made if link.exists())


def test_a_commit_takes_a_link_that_leaves_only_by_name(project, tmp_path, backend):
    (project / "private.txt").write_text("hidden")
    with project.open(hide="private.txt") as box:
        box.run(
            f"ln -s {tmp_path}/canary out; ln -s out chain; ln -sf ../canary link;"
            f"ln -s src/c.txt near; ln -s {project.path}/b.txt whole; ln -s .envrc settings;"
            "ln -s private.txt peek; python3 -m venv --without-pip env"
        ).check()
        box.commit()
        left = {change.path: change.protected for change in box.changes()}
        assert left == dict.fromkeys(["out", "chain", "link", "settings", "peek"], True)
        assert (project / "near").read_text() + (project / "whole").read_text() == "c\nb\n"
        assert os.readlink(project / "link") == "a.txt"
        assert project.sh("env/bin/python -c 'print(1)'") == "1\n"
        assert not (project / "out").is_symlink()
        box.commit(["out"])
        assert (project / "out").is_symlink()


def test_a_download_holds_back_and_names_the_links_that_leave(tmp_path, backend):
    (tmp_path / "canary").write_text("the user's")
    results, events = tmp_path / "deep/results", []
    with Sandbox(on_event=events.append) as box:
        box.run(
            f"mkdir -p sub locked; echo 1 > sub/a; ln -s {tmp_path}/canary out.txt;"
            "ln -s ../../../canary locked/up; chmod 555 locked; ln -s out.txt chain;"
            'ln -s sub/a near; ln -s "$PWD/sub/a" whole; python3 -m venv --without-pip env'
        ).check()
        assert box.files.download(".", results) == ["chain", "locked/up", "out.txt"]
        assert sorted(os.listdir(results)) == ["env", "locked", "near", "sub", "whole"]
        assert (results / "near").read_text() == (results / "whole").read_text() == "1\n"
        assert (results / "env/bin/python").exists()
        assert os.listdir(results / "locked") == []
        assert "'out.txt'" in next(e.data["target"] for e in events if e.kind == "denial")
        assert box.files.download(".", tmp_path / "named", links=["out.txt"])[0] == "chain"
        assert (tmp_path / "named/out.txt").read_text() == "the user's"


def test_a_download_makes_no_link_through_one_that_is_there(tmp_path, backend):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/data").symlink_to(tmp_path)
    with Sandbox() as box:
        box.run("ln -s data/canary out.txt").check()
        assert box.files.download(".", tmp_path / "results") == ["out.txt"]
