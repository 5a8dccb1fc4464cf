import itertools
import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ringfence import Conflict, SandboxError
from ringfence.cli import commit
from ringfence.cli.changes import settle
from ringfence.waiting import block
from ringfence.workspace import quota, readonly, store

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


@pytest.mark.once
def test_each_listing_says_what_is_left_out_or_held_back(project, capsys):
    line = "truncate -s 900M huge; ln -s /etc/passwd out; echo x > new"
    outcome = leave(project, line, quiet=False)
    assert [each["path"] for each in outcome["left_out"]] == ["huge"]
    said = [capsys.readouterr().err, *(cli(project.path, c).stderr for c in ("diff", "commit"))]
    for text in said:
        assert f"huge: {outcome['left_out'][0]['reason']}" in text
        assert "[protected] out -> /etc/passwd" in text and "only by name: ringfence" in text
    assert leave(project, "truncate -s 900M huge", quiet=False)["id"] is None
    assert "left out:" in capsys.readouterr().err


def test_a_commit_that_conflicts_at_the_end_of_a_run_keeps_the_changes(project):
    with project.open() as box:
        box.run("echo x > b.txt").check()
        project.sh("echo y > b.txt")
        with pytest.raises(Conflict):
            settle(box, commit=True, quiet=True)
    assert "-y\n+x\n" in cli(project.path, "diff").stdout
    cli(project.path, "commit", status=125)


@pytest.mark.parametrize(("bound", "value"), [("MAX_SETS", 2), ("MAX_BYTES", 150_000)])
@pytest.mark.once
def test_a_full_store_refuses_its_own_project_and_drops_nothing(project, monkeypatch, bound, value):
    monkeypatch.setattr(quota, bound, value)
    other = project.copy()
    ids = [leave(other, "echo x > new")["id"]]
    for name in "ab":
        assert quota.admit(str(project.path)) == []
        ids.append(leave(project, f"head -c 100000 /dev/zero > {name}")["id"])
    with pytest.raises(SandboxError, match=r"is full.*ringfence discard"):
        quota.admit(str(project.path))
    assert quota.admit(str(other.path)) == []
    ids.append(leave(project, "echo admitted before > c")["id"])
    assert [summary.id for summary in store.summaries()] == ids[::-1]


@pytest.mark.once
def test_only_a_set_of_ignored_files_makes_way(project, monkeypatch):
    project.sh("git init -q; echo '*.o' > .gitignore; touch old.o kept.o; git add -f kept.o")
    lines = ["touch a.o new", "echo x > kept.o", "mkdir d; echo '*' > d/.gitignore"]
    ids = [leave(project, line)["id"] for line in (*lines, "touch b.o; echo x > old.o")]
    monkeypatch.setattr(quota, "MAX_SETS", 4)
    assert [summary.id for summary in quota.admit(str(project.path))] == ids[3:]
    monkeypatch.setattr(quota, "MAX_TOTAL_SETS", 3)
    with pytest.raises(SandboxError, match="diff --list"):
        quota.admit("/elsewhere")
    assert [summary.id for summary in store.summaries()] == ids[2::-1]


@pytest.mark.once
def test_a_run_is_refused_before_it_starts_unless_it_can_leave_no_set(project, backend):
    for number in range(quota.MAX_SETS):
        leave(project, f"touch {number}")
    run = ("run", "--backend", backend, "--isolation", "process")
    refused = cli(project.path, *run, "--", "echo", "ran", status=125)
    assert refused.stdout == "" and "ringfence discard" in refused.stderr
    assert (
        cli(project.path, *run, "--workspace-mode", "read", "--", "echo", "ran").stdout == "ran\n"
    )
    cli(project.path, "discard")
    assert "kept as" in cli(project.path, *run, "--", "touch", "new").stderr
    assert len(store.summaries()) == quota.MAX_SETS


@pytest.mark.once
def test_a_set_that_may_yet_be_replaced_or_that_conflicts_stands_in_for_no_other(project):
    first = leave(project, "echo x > b.txt")["id"]
    with project.open() as box:
        box.run("echo x > b.txt").check()
        interim = block(box._wrapped._review.use(lambda changed: changed.keep(interim=True)))
        store.discard(interim.summary)
        project.sh("echo y > b.txt")
        second = settle(box, commit=False, quiet=True)["id"]
    project.sh("echo b > b.txt")
    assert [summary.id for summary in store.summaries()] == [second, first]
    cli(project.path, "commit", first)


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


@pytest.mark.parametrize(
    ("move", "folder", "options"),
    [
        ("mv project new", "new/src", ()),
        ("mv project new", ".", ("--workspace", "new")),
        ("mv project new; cp -a new project", "new", ()),
        ("mv project new; ln -s new project", "new", ()),
    ],
)
@pytest.mark.once
def test_a_set_follows_its_folder(project, move, folder, options):
    project.sh("git init -qb main; git add .; git commit -qm first")
    name = leave(project, "echo x > a.txt; git commit -qam second; git config user.name Bo")["id"]
    top = type(project)(project.path.parent)
    top.sh(move)
    assert "+++ b/a.txt" in cli(top / folder, "diff", *options).stdout
    cli(top / folder, "commit", name, *options)
    state = "cd new; git status -s; git log --format=%s; git config user.name"
    assert (top.sh(state), store.summaries()) == ("second\nfirst\nBo\n", [])


@pytest.mark.once
def test_a_set_follows_a_git_folder_that_moved_with_its_workspace(project):
    project.sh(
        "git init -qb main; git add .; git commit -qm first; git init -q ../top; cd ../top;"
        "git -c protocol.file.allow=always submodule add -q ../project part"
    )
    top = type(project)(project.path.parent)
    leave(type(project)(top / "top/part"), "echo x > a.txt; git commit -qam second")
    top.sh("mv top new")
    cli(top / "new/part", "commit")
    assert top.sh("cd new/part; git status -s; git log --format=%s") == "second\nfirst\n"


@pytest.mark.once
def test_a_set_never_follows_a_copy_and_the_error_gives_a_fix(project):
    name, copy = leave(project, "echo x > new")["id"], project.copy()
    copy.sh("rm -r ../project")
    assert "no changes are pending" in cli(copy.path, "commit", status=125).stderr
    for words in (("diff", name), ("commit", name, "--workspace", ".")):
        assert "put the project back" in cli(copy.path, *words, status=125).stderr
    copy.sh("cp -a . ../project")
    cli(copy.path, "commit", name)
    assert (project / "new").exists() and not (copy / "new").exists()


@pytest.mark.once
def test_a_set_whose_move_was_killed_is_still_found(project):
    leave(project, "echo x > new")
    project.sh("mv ../project ../new")
    moved = type(project)(project.path.parent / "new")
    assert doomed(moved, 1) == -signal.SIGKILL
    (summary,) = store.summaries()
    assert summary.workspace == str(moved.path) and not store.summaries(summary.workspace)
    cli("/", "commit", summary.id)
    assert (moved / "new").exists()


LOCKED = "chmod 555 . src; chmod 2500 src/deep"
MODES = "stat -c %a . src src/deep; find . -name '.ringfence*'"
IN_LOCKED = "echo x | tee a.txt src/c.txt src/deep/d.txt"


@pytest.mark.parametrize("later", [False, True], ids=["live", "pending"])
def test_an_edit_in_a_read_only_folder_comes_through(project, later):
    modes = project.sh(f"{LOCKED}; {MODES}")
    with project.open() as box:
        box.run(IN_LOCKED).check()
        settle(box, commit=not later, quiet=True)
    if later:
        cli(project.path, "commit")
    assert project.sh(f"cat a.txt src/c.txt src/deep/d.txt; {MODES}") == "x\n" * 3 + modes


@pytest.mark.parametrize("then", ["commit", "discard"])
@pytest.mark.skipif(os.geteuid() == 0, reason="no folder is read-only to root")
@pytest.mark.once
def test_a_killed_commit_gives_read_only_folders_their_modes_back(project, then):
    modes = project.sh(f"{LOCKED}; {MODES}")
    for step in itertools.count():
        project.sh(IN_LOCKED.replace("echo x", "echo old"))
        name = leave(project, IN_LOCKED)["id"]
        if doomed(project, step) != -signal.SIGKILL:
            break
        if store.summaries():
            cli(project.path, then, name)
        assert project.sh(MODES) == modes, step
        assert then == "discard" or project.sh("cat a.txt src/c.txt src/deep/d.txt") == "x\n" * 3
    assert step > 12


@pytest.mark.parametrize("later", [False, True], ids=["live", "pending"])
@pytest.mark.filterwarnings("ignore:the commit left out")
@pytest.mark.once
def test_an_edit_in_anothers_folder_waits_alone(project, monkeypatch, later):
    theirs = (project / "src").stat().st_ino
    with project.open() as box, monkeypatch.context() as patch:
        box.run("echo x | tee a.txt src/c.txt; mkdir -p src/new/empty").check()
        patch.setattr(readonly, "is_writable", lambda fd: os.fstat(fd).st_ino != theirs)
        settle(box, commit=not later, quiet=True)
        if later:
            said = CliRunner().invoke(commit.command, ["--workspace", str(project.path)])
            assert said.exit_code == 0 and f"src/c.txt: {readonly.REASON}" in said.output
    assert project.sh("cat a.txt src/c.txt; ls src") == "x\nc\nc.txt\ndeep\n"
    cli(project.path, "commit")
    assert project.sh("cat src/c.txt; ls src/new") == "x\nempty\n"


@pytest.mark.once
def test_anothers_file_in_a_sticky_folder_waits(project, monkeypatch):
    project.sh("chmod 1777 src; chmod 777 .")
    leave(project, "echo x | tee a.txt src/c.txt src/new")
    kept = store.load(store.summaries()[0])
    with kept.open_host() as host, monkeypatch.context() as patch:
        assert readonly.blocked(host, kept.edits) == {}
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert list(readonly.blocked(host, kept.edits)) == ["src/c.txt"]
