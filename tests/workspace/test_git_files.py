"""Git's own files under an overlay: what the sandbox is shown, and what comes through."""

import json
import subprocess
import sys

import pytest

from ringfence import Conflict, Sandbox

TOKEN = "s3cr3tvalue"
URL = f"https://me:{TOKEN}@example.com/a.git"
MASKED = "https://***@example.com/a.git\n"
LOCAL = "git -c protocol.file.allow=always"


@pytest.fixture
def repository(project):
    project.sh("git init -qb main; git add -A; git commit -qm first")
    return project


def run(box, line):
    result = box.run(["bash", "-ec", line])
    assert result.exit_code == 0, result.stderr
    return result.stdout


def held(box):
    return sorted(change.path for change in box.changes() if change.protected)


def settings(project):
    return dict(line.split("=", 1) for line in project.sh("git config --local -l").splitlines())


def test_tracked_protected_files_do_not_stop_git_and_are_held_back(repository, backend):
    repository.sh(
        "mkdir .vscode; echo 1 | tee .vscode/settings.json .envrc; git add -A; git commit -qm one;"
        "git switch -qc side; echo 2 | tee .vscode/settings.json .envrc; git commit -qam two;"
        "git switch -q main; echo more >> b.txt; git commit -qam three"
    )
    with repository.open(backend=backend) as box:
        run(box, "git switch -q side; git rebase -q main; echo 3 > .envrc; git stash -q")
        assert run(box, "git stash pop -q; git reset -q --hard; cat .envrc") == "2\n"
        box.commit()
        assert held(box) == [".envrc", ".vscode/settings.json"]
        assert repository.sh("cat .envrc .vscode/settings.json") == "1\n1\n"
        box.commit([".envrc", ".vscode"])
    assert repository.sh("git status --short; git log --format=%s") == "two\nthree\none\nfirst\n"


def test_harmless_settings_come_through_and_the_rest_waits(repository, backend):
    repository.sh(f"git remote add origin {URL}; git config branch.main.remote origin")
    with repository.open(backend=backend) as box:
        assert TOKEN not in run(box, "cat .git/config; git remote -v")
        assert box.changes() == []
        run(box, "git remote rename origin up; git branch -m trunk; git config user.name A")
        run(box, "git config core.pager ./evil")
        repository.sh("git config core.editor vi")
        box.commit()
        now = settings(repository)
        assert (now["remote.up.url"], now["branch.trunk.remote"]) == (URL, "up")
        assert (now["user.name"], now["core.editor"], "core.pager" in now) == ("A", "vi", False)
        assert held(box) == [".git/config"]
        assert "+\tpager = ./evil" in box.diff()
        assert TOKEN not in box.diff()
        repository.sh("git config user.name B")
        run(box, "git config pull.rebase true")
        box.commit(".git/config")
        now |= {"user.name": "B", "pull.rebase": "true", "core.pager": "./evil"}
        assert settings(repository) == now
        run(box, "git config --unset pull.rebase")
        box.commit()
        assert box.changes() == []
    assert settings(repository).keys() == now.keys() - {"pull.rebase"}


def test_a_key_that_the_user_set_too_keeps_the_users_value(repository, backend):
    with repository.open(backend=backend) as box:
        run(box, "git config user.name A; git config pull.rebase true")
        repository.sh("git config user.name B")
        with pytest.raises(Conflict, match=r"\.git/config"):
            box.commit(".git/config")
        box.commit()
        assert held(box) == [".git/config"]
    assert settings(repository).items() >= {"user.name": "B", "pull.rebase": "true"}.items()


def test_a_pending_set_is_merged_with_the_config_of_the_day(repository, backend):
    def ringfence(*words):
        command = [sys.executable, "-m", "ringfence", *words]
        done = subprocess.run(command, cwd=repository.path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    repository.sh(f"git remote add origin {URL}")
    line = "git config user.name A; git config alias.x '!id'"
    ringfence("run", "--backend", backend, "--workspace", ".", "--", "sh", "-c", line)
    repository.sh("git config core.editor vi")
    outcome = json.loads(ringfence("commit", "--json"))
    assert [change["path"] for change in outcome["pending"]] == [".git/config"]
    now = settings(repository)
    assert (now["user.name"], now["core.editor"], "alias.x" in now) == ("A", "vi", False)
    repository.sh("git config user.name B")
    shown = ringfence("diff")
    assert ("x = !id" in shown, TOKEN in shown) == (True, False)
    ringfence("commit", ".git/config")
    assert settings(repository) == now | {"user.name": "B", "alias.x": "!id"}
    assert now["remote.origin.url"] == URL


def test_new_repositories_and_submodules_come_through(repository, backend):
    repository.sh("git init -q ../lib; cd ../lib; echo l > l; git add l; git commit -qm lib")
    with repository.open(backend=backend, read=[repository / "../lib"]) as box:
        run(box, f"{LOCAL} submodule -q add {repository.path.parent}/lib deps/lib")
        run(box, "git commit -qm lib; git init -q fresh; git init -q --bare store")
        run(box, "git remote add origin ./store; git push -qu origin main; git clone -q store copy")
        assert held(box) == []
        box.commit()
        assert box.changes() == []
    assert repository.sh("git -C deps/lib log --format=%s; git -C deps/lib status -s") == "lib\n"
    assert repository.sh("git log -1 --format=%s @{u}; git fsck --no-dangling") == "lib\n"


def test_what_makes_the_hosts_git_run_a_command_is_held(repository, backend):
    repository.sh("mkdir -p asleep/hooks; touch asleep/hooks/pre-receive")
    expected = {
        ".git/rebase-merge/git-rebase-todo": "printf 'pick 1 a\\n x touch ran\\n' >",
        ".git/rebase-merge/strategy": "echo x/evil >",
        ".git/objects/info/alternates": "echo /elsewhere >",
        ".git/hooks/new.sample": "echo >",
        "store/hooks/pre-receive": "echo >",
        "store/config": "git config core.fsmonitor ./evil; cp .git/config",
        "pointed/.git": "echo gitdir: ../store >",
        "asleep/HEAD": "mkdir asleep/objects asleep/refs; cp .git/HEAD",
    }
    with repository.open(backend=backend) as box:
        run(box, "git init -q --bare store; mkdir .git/rebase-merge pointed")
        run(box, "echo 'pick 1 a' > .git/rebase-merge/git-rebase-todo")
        assert held(box) == []
        run(box, "; ".join(f"{line} {path}" for path, line in expected.items()))
        assert held(box) == sorted([*expected, ".git/config"])
        box.commit()
    assert [path for path in expected if (repository / path).exists()] == ["store/config"]
    assert "evil" not in repository.sh("cat store/config .git/config")


def test_a_hidden_tracked_file_is_unchanged_for_git_and_left_alone(repository, backend):
    repository.sh("echo mine >> src/c.txt; git update-index --skip-worktree b.txt")
    with repository.open(backend=backend, hide=["src", "blob", "b.txt"]) as box:
        assert run(box, "git status --short; git diff") == ""
        assert box.changes() == []
        run(box, "echo 31 >> a.txt; git stash -q; git stash pop -q; git add -A; git commit -qm a")
        box.commit()
        run(box, "git reset -q --hard; echo 32 >> a.txt; git add -A")
        box.commit()
        assert box.changes() == []
    assert repository.sh("git status --short") == "M  a.txt\n M src/c.txt\n"
    assert (
        repository.sh("git ls-files -t | grep ^S; git diff --name-only @~ @") == "S b.txt\na.txt\n"
    )


@pytest.mark.parametrize("way", ["overlay", "read", "write", "grant"])
def test_no_way_of_opening_a_repository_shows_a_token(repository, backend, way):
    repository.sh(
        f"git remote add origin {URL}; git clone -q . inner; git -C inner remote add up {URL};"
        f"{LOCAL} submodule -q add $PWD/inner lib; git -C lib config http.extraHeader 'A: {TOKEN}'"
    )
    fields = {"workspace": repository.path, "workspace_mode": way}
    top = repository.path if way == "grant" else "."
    with Sandbox(
        backend=backend, **{"read": [repository.path]} if way == "grant" else fields
    ) as box:
        found = run(box, f"cd {top}; cat {{.,inner}}/.git/config .git/modules/*/config")
    assert (found.count("example.com"), TOKEN in found) == (2, False)


def test_a_linked_worktree_gets_the_same_treatment(repository, backend):
    repository.sh(f"git remote add origin {URL}; git worktree add -q ../side")
    side = type(repository)(repository.path.parent / "side")
    with side.open(backend=backend, hide=["b.txt"]) as box:
        assert TOKEN not in run(box, "git remote -v")
        run(box, "git config user.name A; echo 31 >> a.txt; git add -A; git commit -qm a")
        box.commit()
        assert box.changes() == []
    assert settings(repository).items() >= {"user.name": "A", "remote.origin.url": URL}.items()
    assert side.sh("git status -s; git ls-files -t b.txt; git log -1 --format=%s") == "H b.txt\na\n"


def test_a_token_in_a_reflog_is_masked_and_kept(repository, backend):
    repository.sh(f"GIT_REFLOG_ACTION='pull {URL}' git commit -qm second --allow-empty")
    with repository.open(backend=backend) as box:
        for _ in range(2):
            shown = run(box, "git commit -qm more --allow-empty; git reflog; git reflog main")
            assert ("example.com" in shown, TOKEN in shown) == (True, False)
            box.commit()
    assert repository.sh("git reflog; git reflog main").count(URL) == 2


def test_a_snapshot_brings_neither_the_mask_nor_the_bits_to_the_host(repository, backend):
    repository.sh(f"git remote add origin {URL}")
    with repository.open(backend=backend, hide=["b.txt"]) as box:
        run(box, "git config user.name A; echo 31 >> a.txt; git add -A")
        box.snapshot(saved := repository / "../saved.tar.gz")
    repository.sh("git config core.editor vi")
    with repository.open(backend=backend, hide=["b.txt"], snapshot=saved) as box:
        box.commit()
    wanted = {"user.name": "A", "core.editor": "vi", "remote.origin.url": URL}
    assert settings(repository).items() >= wanted.items()
    assert repository.sh("git status -s; git ls-files -v b.txt") == "M  a.txt\nH b.txt\n"


@pytest.mark.parametrize("fields", [{"workspace_mode": "read"}, {"read_only": True}], ids=str)
def test_a_hidden_tracked_file_is_unchanged_in_a_read_only_workspace(repository, backend, fields):
    repository.sh(f"git remote add origin {URL}")
    with repository.open(backend=backend, hide=["b.txt"], **fields) as box:
        assert run(box, "git status -s; git diff; git config remote.origin.url") == MASKED


@pytest.mark.only("native", "landlock")
def test_new_repositories_and_worktrees_come_through_when_written_directly(repository, backend):
    with repository.open(backend=backend, workspace_mode="write", hide=["b.txt"]) as box:
        result = box.run("git init -q fresh && git clone -q . copy && git worktree add -q side")
        assert (result.exit_code, result.denials) == (0, [])
    assert repository.sh("git -C side status -sb; git -C copy status -s") == "## side\n"


@pytest.mark.only("landlock")
def test_a_copys_index_vouches_for_the_files_that_the_hosts_does(repository, backend):
    repository.sh("touch -d 2001-01-01 b.txt src/c.txt; git status -s")
    # Only its ctime tells that this one has changed.
    repository.sh("echo B > b.new; touch -r b.txt b.new; sleep 1.1; mv b.new b.txt")
    with repository.open(backend=backend) as box:
        assert box.changes() == []
        assert run(box, "git diff-files --name-only") == "b.txt\n"
        assert run(box, "git sparse-checkout set other; ls -d src || :") == ""


@pytest.mark.parametrize(
    "mode", ["overlay", pytest.param("write", marks=pytest.mark.only("native", "landlock"))]
)
def test_an_edit_to_a_hidden_file_in_the_second_of_its_index_still_shows(repository, backend, mode):
    repository.sh(
        "git config core.trustctime false; echo 1 > b.txt; touch -d 2001-01-01 b.txt;"
        "git commit -qam one; echo 2 > b.txt; touch -d 2001-01-01 b.txt .git/index"
    )
    with repository.open(backend=backend, hide=["b.txt"], workspace_mode=mode) as box:
        run(box, "echo more >> a.txt; git commit -qam inside")
        if mode == "overlay":
            box.commit()
    assert repository.sh("git status --short") == " M b.txt\n"
