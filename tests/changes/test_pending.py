import itertools
import json
import signal
import subprocess
import sys

import pytest

from ringfence import Conflict
from ringfence.changes import store
from ringfence.cli.changes import settle

pytestmark = pytest.mark.usefixtures("backend")

EDIT = "echo x > a.txt; rm -r src b.txt; echo x > src; mkdir b.txt; echo x > b.txt/x"

# Dies by SIGKILL just before its Nth call that changes a folder or a mode.
DOOMED = """
import os, sys
from ringfence import Sandbox
from ringfence.cli import main
left = int(sys.argv[1])
def countdown(event, _):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.chmod"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
if sys.argv[2:]:
    with Sandbox(workspace=".") as box:
        box.run(sys.argv[2]).check()
        sys.addaudithook(countdown)
        box.commit()
else:
    sys.addaudithook(countdown)
    sys.argv[1:] = ["commit"]
    main()
"""


@pytest.fixture(autouse=True)
def empty_store():
    yield
    for summary in store.summaries(strict=False):
        store.discard(summary)
    store.trim()


def cli(folder, *arguments, status=0):
    command = [sys.executable, "-m", "ringfence", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    return done


def leave(project, line, quiet=True):
    with project.open() as box:
        box.run(line).check()
        return settle(box, commit=False, quiet=quiet)


def doomed(project, *arguments):
    command = [sys.executable, "-c", DOOMED, *map(str, arguments)]
    return subprocess.run(command, cwd=project.path, capture_output=True, timeout=60).returncode


def test_kept_changes_can_be_shown_and_committed_in_parts(project):
    leave(project, "echo x > a.txt; echo x > src/c.txt; echo x > .envrc")
    assert "+++ b/a.txt" in cli(project.path, "diff").stdout
    assert "a.txt" not in cli(project / "src", "diff", "c.txt").stdout
    cli(project / "src", "commit", "c.txt")
    assert (project / "src/c.txt").read_text() == "x\n" != (project / "a.txt").read_text()
    outcome = json.loads(cli("/", "commit", "--workspace", project.path, "--json").stdout)
    assert outcome["pending"] == [{"path": ".envrc", "kind": "added", "protected": True}]
    cli("/", "commit", outcome["id"], ".envrc")
    assert (project / ".envrc").exists()
    assert "no changes are pending" in cli(project.path, "commit", status=125).stderr


@pytest.mark.parametrize("user", ["echo y > b.txt", "rm b.txt", "echo y > new", "rm -r src"])
@pytest.mark.sampled
def test_a_conflict_is_still_found_later(project, user):
    leave(project, "echo x | tee a.txt b.txt new src/new")
    project.sh(user)
    before = project.tree()
    assert "changed on the host too" in cli(project.path, "commit", status=125).stderr
    assert project.tree() == before
    cli(project.path, "commit", "a.txt")


@pytest.mark.once
def test_a_second_run_keeps_the_first_runs_changes_apart(project, capsys):
    first = leave(project, "echo 1 > one")["id"]
    leave(project, "echo 2 > two")
    second = leave(project, "echo 2 > two", quiet=False)["id"]
    assert "1 earlier set" in capsys.readouterr().err
    assert leave(project, "true")["id"] is None
    sets = json.loads(cli("/", "diff", "--list", "--json").stdout)
    assert [each["id"] for each in sets] == [second, first]
    assert "1 other set" in cli(project.path, "discard").stderr
    cli(project.path, "commit")
    assert (project / "one").exists() and not (project / "two").exists()


@pytest.mark.once
def test_the_list_is_bounded_escaped_and_leads_with_protected_files(project, capsys):
    leave(project, "touch $'\\e[2J' f{1..50} src/.envrc", quiet=False)
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) < 30 and all(line.isprintable() for line in lines)
    assert "[protected] src/.envrc" in lines[1]


def test_a_commit_that_conflicts_at_the_end_of_a_run_keeps_the_changes(project):
    with project.open() as box:
        box.run("echo x > b.txt").check()
        project.sh("echo y > b.txt")
        with pytest.raises(Conflict):
            settle(box, commit=True, quiet=True)
    assert "-y\n+x\n" in cli(project.path, "diff").stdout
    cli(project.path, "commit", status=125)


@pytest.mark.parametrize(("bound", "value"), [("MAX_SETS", 2), ("MAX_BYTES", 250_000)])
@pytest.mark.once
def test_the_store_is_bounded_and_says_what_it_drops(project, monkeypatch, capsys, bound, value):
    monkeypatch.setattr(store, bound, value)
    ids = [leave(project, f"head -c 100000 /dev/zero > {n}", quiet=False)["id"] for n in "abc"]
    assert [summary.id for summary in store.summaries()] == ids[:0:-1]
    assert f"to make room: {ids[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "upgrade"), ("{", "damaged")])
@pytest.mark.once
def test_a_newer_or_damaged_set_is_refused(project, text, message):
    leave(project, "echo x > new")
    (summary,) = store.summaries()
    with open(f"{store.load(summary).folder}/manifest", "w") as manifest:
        manifest.write(text)
    assert message in cli(project.path, "commit", status=125).stderr
    store.discard(summary)


@pytest.mark.once
def test_a_commit_killed_at_any_step_is_completed_by_the_next(project):
    expected = project.copy()
    expected.sh(EDIT)
    project.sh("cp -a . ../original")
    for step in itertools.count():
        project.sh("rm -r ./*; cp -a ../original/. .")
        leave(project, EDIT)
        if doomed(project, step) != -signal.SIGKILL:
            break
        if store.summaries():
            cli(project.path, "commit")
        assert (project.tree(), store.summaries()) == (expected.tree(), []), step
    assert step > 12


def test_the_next_sandboxs_commit_completes_a_killed_one(project):
    expected = project.copy()
    expected.sh(f"{EDIT}; echo x > later")
    assert doomed(project, 8, EDIT) == -signal.SIGKILL
    assert "interrupted" in cli(project.path, "discard", status=125).stderr
    with project.open() as box:
        box.run("echo x > later").check()
        box.commit()
    assert project.tree() == expected.tree()


def test_completing_a_commit_spares_what_the_user_edited_since(project):
    assert doomed(project, 3, "echo x > a.txt; echo x > b.txt") == -signal.SIGKILL
    project.sh("echo mine > b.txt")
    assert "except for 'b.txt'" in cli(project.path, "commit", status=125).stderr
    assert project.sh("cat a.txt b.txt; find . -name '.ringfence*'") == "x\nmine\n"
    assert "-mine\n+x\n" in cli(project.path, "diff").stdout
