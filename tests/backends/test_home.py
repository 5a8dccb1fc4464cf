"""Where the home folder is granted, its dot entries are hidden unless the policy names them."""

import os
import subprocess
import sys

import pytest

import ringfence
from ringfence import Policy
from ringfence.plan.access import resolve_access

STORES = [".config/pip/pip.conf", ".condarc", ".unheard-of/token", ".linked", ".config/tool/key"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in ("notes", "dotfiles/linked", "dotfiles/tool/key", ".local/bin/a", *STORES[:3]):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("plain\n" if name == "notes" else "canary\n")
    (home / ".linked").symlink_to("dotfiles/linked")
    (home / ".config/tool").symlink_to("../dotfiles/tool")
    (home / ".here").symlink_to(".")
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.mark.parametrize("how", ["trust-medium", "read", "parent"])
def test_they_cannot_be_read(home, how, backend):
    folders = {"read": home, "parent": home.parent}
    policy = Policy(read=folders[how]) if how in folders else Policy.preset(how)
    paths = [str(home / name) for name in (*STORES, "dotfiles/linked", "dotfiles/tool/key")]
    assert ringfence.run(["cat", *paths, str(home / "notes")], policy).stdout == "plain\n"
    named = policy.merge(read=[home / name for name in STORES[:3]])
    assert ringfence.run(["cat", *paths], named).stdout == "canary\n" * 3


def test_they_cannot_be_changed(home, backend):
    before = sorted(os.listdir(home))
    line = "cd; echo x > .local/bin/ls; echo x > .condarc; rm .linked; mv .config c; echo x > notes"
    ringfence.run(line, Policy.preset("trust-medium")).check()
    assert sorted(os.listdir(home)) == before
    assert os.listdir(home / ".local/bin") == ["a"]
    assert [(home / name).read_text() for name in (".condarc", "notes")] == ["canary\n", "x\n"]
    ringfence.run(line, Policy.preset("trust-medium").merge(write=home / ".local/bin")).check()
    assert (home / ".local/bin/ls").exists()


@pytest.mark.only("native", "landlock")
def test_no_new_one_reaches_the_host(home, backend):
    before = set(os.listdir(home))
    line = "cd; echo x > .bashrc; mkdir -p .new/bin; ln -s notes .profile; echo x > a; mv a .zshrc"
    ringfence.run(f"{line}; mkdir work; echo x > work/.keep", Policy.preset("trust-medium")).check()
    assert set(os.listdir(home)) - before <= {"a", "work"}


def test_the_rule_is_for_the_home_folder_and_its_parents_but_not_the_root(home):
    def rule(**fields):
        return resolve_access(Policy(**fields)).dot_entries_of

    assert rule(workspace=home) == rule(write=home.parent) == str(home)
    assert rule(read="/") is rule(write=home / "dotfiles") is None
    assert str(home / ".condarc") in resolve_access(Policy.preset("trust-high")).withheld


@pytest.mark.parametrize("field", ["read", "write"])
def test_a_python_that_lives_in_one_still_works(home, field, backend):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / ".venv"], check=True)
    next(home.glob(".venv/lib/*/site-packages")).joinpath("mine.py").write_text("print('works')")
    fields = {field: home, "python": home / ".venv/bin/python"}
    assert ringfence.run_code("import mine", **fields).check().stdout == "works\n"
    assert ringfence.run("python -c 'import mine'", **fields).check().stdout == "works\n"
