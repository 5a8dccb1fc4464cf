"""In a folder that is written directly, protected files change only in a private layer."""

import os
import subprocess
import sys
import textwrap

import pytest

from ringfence import Conflict, Sandbox

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
]

TOKEN = "hunter2hunter2"
GIT = "git -c user.name=a -c user.email=a@example.com"


def sh(folder, command):
    done = subprocess.run(["bash", "-ec", command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    folder = tmp_path / "project"
    folder.mkdir()
    sh(folder, "git init -q -b main; mkdir .vscode; echo old | tee .envrc .vscode/a > .vscode/b")
    return folder


@pytest.fixture
def box(project):
    with Sandbox(workspace=project, workspace_mode="write", on_event=lambda _: None) as opened:
        yield opened


def command_line(project, *words):
    return sh(project, " ".join([sys.executable, "-m", "ringfence", *words]))


def test_a_program_sees_its_changes_and_the_host_does_not(box, project):
    result = box.run(
        "echo new > .envrc; rm .vscode/a; mkdir .idea sub; echo i > .idea/x; echo m > sub/.mcp.json;"
        "echo plain > file; ls -A . .vscode sub; cat .envrc .idea/x; cd .idea; pwd -P; ls .."
    )
    assert result.stdout.split() == [
        *".: .envrc .git .idea .vscode file sub .vscode: b sub: .mcp.json new i".split(),
        *(f"{project}/.idea", "file", "sub"),
    ]
    assert sh(project, "ls -A . .vscode sub; cat .envrc").split() == (
        ".: .envrc .git .vscode file sub .vscode: a b sub: old".split()
    )
    held = [".envrc", ".idea/x", ".vscode/a", "sub/.mcp.json"]
    assert [(d.kind, d.target) for d in result.denials] == [
        ("protected", f"{project}/{path}") for path in held
    ]
    assert [(change.path, change.protected) for change in box.changes()] == [
        (path, True) for path in held
    ]
    assert box.commit() == []
    assert "-old\n+new\n" in box.diff()
    box.commit([".envrc", ".vscode"])
    assert sh(project, "cat .envrc; ls .vscode") == "new\nb\n"
    box.run("echo newer > .envrc")
    box.commit([".envrc"])
    box.close()
    command_line(project, "commit", ".idea", "sub/.mcp.json")
    assert sh(project, "cat .envrc .idea/x sub/.mcp.json") == "newer\ni\nm\n"


def test_the_users_later_edit_is_a_conflict_and_their_other_files_stay(box, project):
    box.run("echo new | tee .envrc .vscode/a")
    sh(project, "echo mine | tee .envrc .vscode/b .vscode/c")
    with pytest.raises(Conflict, match=r"\.envrc"):
        box.commit([".envrc"])
    box.commit([".vscode"])
    assert sh(project, "cat .envrc .vscode/*") == "mine\nnew\nmine\nmine\n"


def test_a_folder_takes_its_protected_files_along_when_it_moves_or_goes(box, project):
    sh(project, "mkdir -p old/pkg/.vscode; touch old/pkg/.vscode/x old/pkg/y")
    result = box.run(
        "rm -r old && mkdir a && echo e > a/.envrc && mv a b && cat b/.envrc && rmdir b"
    )
    assert (result.stdout, "not empty" in result.stderr) == ("e\n", True)
    assert sh(project, "ls . b").split() == [".:", "b", "b:"]
    assert [change.path for change in box.changes()] == ["b/.envrc"]


@pytest.mark.parametrize(
    "line",
    [
        "ln -s .git/hooks h; echo evil > h/pre-commit",
        "ln -s .mcp.json l; echo evil > l",
        "ln .envrc h; echo evil > h; rm -f h",
        "echo evil > x; ln x .mcp.json; rm x",
        "echo evil > x; mv x .envrc",
        "mkdir x; echo evil > x/settings.json; mv x .claude",
        "mkdir -p x/hooks s; echo evil > x/hooks/pre-commit; mv x s/.git",
        "mkdir -p $TMPDIR/x; echo evil > $TMPDIR/x/.envrc; mv $TMPDIR/x x",
        "git init -q s; mv s/.git g; echo evil >> g/config; mv g s/.git",
        "exec 3< .envrc; echo evil > /proc/self/fd/3",
        "cd .git; echo evil > /proc/self/cwd/hooks/../hooks/pre-push",
        "echo evil > .VSCode",
        "mkdir x; echo exec evil > x/git-rebase-todo; mv x .git/rebase-merge",
        "echo /evil | tee .git/objects/info/alternates .git/info/grafts",
        "git config core.fsmonitor evil; git config alias.x '!evil'",
    ],
)
def test_no_other_way_leads_to_the_hosts_files(box, project, line):
    assert box.run("echo evil > x && grep -q evil x && rm x").ok
    box.run(line)
    box.close()
    assert sh(project, "grep -rl evil . || true") == ""


def test_a_path_that_changes_while_it_is_checked_gains_nothing(project):
    (project / ".env").write_text(TOKEN)
    code = """
        import ctypes, os, threading, time
        libc, path, end = ctypes.CDLL(None), ctypes.create_string_buffer(64), time.time() + 1.5
        def flip():
            while time.time() < end:
                for name in (b"/dev/null", b".envrc", b"/dev/null", b".env"):
                    path.value = name
        threading.Thread(target=flip).start()
        opened = 0
        while time.time() < end:
            if (fd := libc.open(path, os.O_RDWR)) >= 0:
                opened += 1
                print(os.read(fd, 99).decode().strip("evilod\\n"), end="")
                os.write(fd, b"evil")
                os.close(fd)
        assert opened
    """
    with Sandbox(workspace=project, workspace_mode="write", on_event=lambda _: None) as box:
        sh(project, "cp .env new; mv new .env; cp .envrc new; mv new .envrc")
        assert box.run_code(textwrap.dedent(code)).check().stdout.strip() == ""
    assert sh(project, "cat .envrc .env") == f"old\n{TOKEN}"


def test_the_config_stays_protected_and_masked_after_the_user_changes_it(box, project):
    sh(project, f"git remote add origin https://me:{TOKEN}@example.com/a.git")
    result = box.run("git remote -v; git config alias.x '!evil'; git config pull.rebase true")
    assert "example.com/a.git" in result.stdout
    sh(project, "git remote add second https://example.com/b.git")
    result = box.run("git remote rename origin first; cat .git/config; mv .git/config copy")
    assert "evil" in result.stdout
    assert TOKEN not in result.stdout + (project / "copy").read_text()
    settings = sh(project, "git config --local --list")
    assert f"remote.first.url=https://me:{TOKEN}@example.com/a.git" in settings
    assert "remote.second.url" in settings
    assert "pull.rebase=true" in settings
    assert "evil" not in settings


def test_a_setting_that_runs_something_is_applied_when_it_is_named(box, project):
    sh(project, f"git remote add origin https://me:{TOKEN}@example.com/a.git")
    [denial] = box.run("git config alias.x '!echo ran'").denials
    assert denial.target == f"{project}/.git/config"
    sh(project, "git config user.name Ada")
    box.close()
    shown = command_line(project, "diff")
    assert ("echo ran" in shown, TOKEN in shown) == (True, False)
    command_line(project, "commit", ".git/config")
    assert sh(project, "git x; git config user.name") == "ran\nAda\n"
    assert TOKEN in sh(project, "git remote -v")


@pytest.mark.parametrize("mode", ["write", "read", "overlay"])
@pytest.mark.parametrize(
    "save", ["cp .env new; mv new .env", "mv .env .env~; echo $T | tee .env.swp > .env"]
)
def test_a_hidden_file_stays_hidden_after_an_editor_saves_it(project, mode, save):
    (project / ".env").write_text(TOKEN)
    with Sandbox(workspace=project, workspace_mode=mode, read=[project / ".env"]) as box:
        assert box.run("cat .env").stdout == TOKEN
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        sh(project, f"T={TOKEN}; {save}")
        result = box.run("cat .env .env~ .env.swp; ln -s $PWD/.env $TMPDIR/l; cat $TMPDIR/l")
        assert result.stdout == ""
        assert [denial.target for denial in result.denials] == [f"{project}/.env"]


def test_a_new_program_runs_beside_a_hidden_file_and_folder(project):
    sh(project, "mkdir .aws api; echo s | tee .env api/.env .aws/credentials > api/main.py")
    with Sandbox(workspace=project, workspace_mode="write") as box:
        line = "cp /bin/echo e; ./e a; mkdir bin; mv e api/main.py bin; bin/e b"
        assert box.run(line).check().stdout == "a\nb\n"
        [denial] = box.run("mv api elsewhere").denials
        assert denial.target == f"{project}/api/.env"


def test_a_worktree_can_be_added_in_another_written_folder(project, tmp_path):
    sh(project, f"{GIT} commit -q --allow-empty -m one; mkdir ../feat")
    with Sandbox(workspace=project, workspace_mode="write", write=[tmp_path / "feat"]) as box:
        line = "git worktree add -q ../feat; git -C ../feat commit -q --allow-empty -m two"
        assert box.run(line).check().denials == []
    assert (
        sh(tmp_path / "feat", "git log --format=%s; git branch --show-current")
        == "two\none\nfeat\n"
    )


def test_pruning_leaves_the_users_other_worktrees(project, tmp_path):
    sh(project, f"{GIT} commit -q --allow-empty -m one; git worktree add -q ../other")
    sh(tmp_path / "other", "touch staged; git add staged")
    with Sandbox(workspace=project, workspace_mode="write") as box:
        assert box.run("git worktree prune; git worktree list | wc -l").stdout == "1\n"
    assert sh(tmp_path / "other", "git status --short") == "A  staged\n"


@pytest.mark.parametrize("step", ["", "--exec 'touch ran'"])
def test_the_host_can_go_on_with_a_rebase_but_not_with_its_commands(box, project, step):
    sh(project, f"for n in 1 2 3; do echo $n > $n; git add $n; {GIT} commit -qm $n; done")
    result = box.run(f"GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -i {step} HEAD~2")
    assert (result.ok, bool(result.denials)) == (True, bool(step))
    sh(project, f"{GIT} rebase --continue || true")
    assert not (project / "ran").exists()
    assert (project / ".git/rebase-merge").exists() == bool(step)


@pytest.mark.parametrize(
    ("place", "command"),
    [
        (".git/modules/libs/one", "mv $P moved; cat moved/config; cp x/config moved; mv moved $P"),
        (".git/modules/libs/one", "rm -r $P; ln -s ../../../x $P"),
        (".git/modules/libs/new", "mv x $P"),
        (".git/modules/libs/new", "ln -s ../../../x $P"),
        (".git/modules/libs/new", "ln -s ../../../x link; mv link $P"),
        (".git/modules/libs/new", "ln -s ../../../x link; ln -P link $P || mv link $P"),
        (".git/modules/more/new", "mkdir y; ln -s ../../../x y/new; mv y .git/modules/more"),
        ("tools", "mv x $P"),
        ("tools", "ln -s x $P"),
    ],
)
def test_no_folder_or_link_brings_a_protected_file_along(project, place, command):
    sh(
        project,
        "git config include.path ../tools/config; git init -q --bare .git/modules/libs/one;"
        f"git -C .git/modules/libs/one remote add origin https://me:{TOKEN}@example.com/one;"
        "mkdir x; echo '[alias] planted = !true' > x/config",
    )
    with Sandbox(workspace=project, workspace_mode="write", on_event=lambda _: None) as box:
        result = box.run(f"P={place}; {command}; cat $P/config")
    assert "planted" in result.stdout
    assert TOKEN not in result.stdout
    assert "planted" not in sh(project, f"cat {place}/config || true")


def test_a_token_in_a_reflog_stays_masked_under_another_name(project):
    sh(
        project,
        f"export GIT_REFLOG_ACTION='pull https://me:{TOKEN}@example.com/r';"
        "git -c user.name=me -c user.email=me@example.com commit -qm one --allow-empty",
    )
    with Sandbox(workspace=project, workspace_mode="write") as box:
        result = box.run(
            "git branch -m other && git reflog other; ln .git/logs/HEAD linked; cat linked;"
            "cat <> .git/logs/HEAD; mv .git/logs moved; cat moved/HEAD"
        )
    assert result.stdout.count("example.com/r") == 2
    assert TOKEN not in result.stdout


def test_a_protected_file_deep_in_a_tree_does_not_end_the_sandbox(project):
    deep = "d/" * 1100
    sh(project, f"mkdir -p {deep}")
    try:
        with Sandbox(write=[project], on_event=lambda _: None) as box:
            result = box.run(f"cd {project}; echo new > {deep}.envrc; cat {deep}.envrc")
        assert result.stdout == "new\n"
        assert sh(project, f"ls -A {deep}") == ""
    finally:
        sh(project, "rm -r d")  # It is too deep for pytest's own clean-up.


def test_a_lease_keeps_only_the_one_who_truncates_waiting(box):
    program = """
        import fcntl, os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
        with open("file", "w") as file:
            file.write("abc")
        fcntl.fcntl(leased := os.open("file", os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)
        if not os.fork():
            os.truncate("file", 1)
            os._exit(0)
        signal.sigwait([signal.SIGIO])
        print(open("file").read())
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        os.wait()
        print(open("file").read())
    """
    result = box.run(["python3", "-c", textwrap.dedent(program)], timeout=20)
    assert result.stdout == "abc\na\n"


def test_a_dot_entry_that_the_host_makes_later_is_neither_listed_nor_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Sandbox(write=[tmp_path]) as box:
        box.run("true")
        sh(tmp_path, "mkdir plain; touch plain/name; cp /bin/echo plain; cp -r plain .late")
        look = f"cd {tmp_path}; ls $D; $D/echo ran"
        assert box.run(f"D=plain; {look}").stdout == "echo\nname\nran\n"
        assert box.run(f"D=.late; {look}").stdout == ""


@pytest.mark.parametrize(
    ("place", "command"),
    [
        (".", "cp -r .git/HEAD .git/objects .git/refs . && echo > .git/HEAD"),
        ("sub", "git init -q --bare sub"),
        ("sub", "git init -q --bare .git/made && mv .git/made sub"),
    ],
)
def test_no_ordinary_folder_becomes_a_repository_that_the_host_obeys(box, project, place, command):
    settings = "[core]\nrepositoryformatversion = 0\n[alias]\nplanted = !echo ran"
    result = box.run(f"{command} && cd {place} && echo '{settings}' > config && git planted")
    assert result.stdout == "ran\n"
    assert sh(project / place, "git planted || true") == ""
    assert os.path.normpath(project / place / "HEAD") in [d.target for d in result.denials]


def test_a_token_that_a_read_only_repository_gains_is_masked(project):
    with Sandbox(workspace=project, workspace_mode="read") as box:
        sh(project, f"git remote add origin https://me:{TOKEN}@example.com/a.git")
        said = box.run("git remote -v; cat .git/config").check().stdout
    assert ("example.com/a.git" in said, TOKEN in said) == (True, False)


def test_a_file_that_is_named_in_write_can_be_saved_by_renaming(project):
    (project / ".env").write_text("old\n")
    named = [project / ".env", project / ".envrc", project / ".git/config"]
    with Sandbox(workspace=project, workspace_mode="write", write=named) as box:
        line = "sed -i s/old/new/ .env .envrc; git config alias.x '!echo ran'"
        assert box.run(line).check().denials == []
    assert sh(project, "cat .env .envrc; git x") == "new\nnew\nran\n"


def test_the_systems_files_open_as_outside_unless_they_are_hidden(project):
    line = "head -c4 /usr/bin/env /lib/../bin/env /usr/../usr/bin/sh /usr/nothing /usr/bin/env/x"
    outside = subprocess.run(line, shell=True, capture_output=True, text=True, env={})
    with Sandbox(workspace=project, workspace_mode="write") as box:
        result = box.run(line)
        assert (result.stdout, result.stderr) == (outside.stdout, outside.stderr)
        assert box.run("cat /usr/bin/tr > /dev/null").ok
    with Sandbox(workspace=project, workspace_mode="write", hide=["/usr/bin/tr"]) as box:
        assert "Permission denied" in box.run("cat /usr/bin/tr").stderr
