"""A hidden path stays where it is, and git takes a hidden file as unchanged whatever it is told."""

import pytest

SUPERVISED = pytest.mark.only("native", "landlock")
MODES = pytest.mark.parametrize("mode", ["overlay", "write"])


@pytest.fixture
def repository(project):
    project.sh(
        "mkdir -p keys/deep; echo k | tee keys/k keys/deep/k key.pem; echo .env > .gitignore;"
        "git init -qb main; git add -A; git commit -qm first; echo S=1 | tee .env src/.env"
    )
    return project


def run(box, line):
    result = box.run(["bash", "-ec", line])
    assert result.exit_code == 0, result.stderr
    return result.stdout


def targets(result, project):
    return {denial.target.removeprefix(f"{project.path}/") for denial in result.denials}


@SUPERVISED
@MODES
@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("mv a.txt .env", ".env"),
        ("mv .env moved", ".env"),
        ("rm -f .env", ".env"),
        ("cp -f a.txt .env", ".env"),
        ("git mv src lib", "src/.env"),
        ("mv src/ lib", "src/.env"),
    ],
)
def test_a_hidden_file_stays_and_the_denials_fix_works(repository, backend, mode, line, path):
    before = repository.tree()
    with repository.open(backend=backend, workspace_mode=mode) as box:
        result = box.run(line)
        assert mode == "write" or box.changes() == []
    assert (result.ok, targets(result, repository), repository.tree()) == (False, {path}, before)
    fix = result.denials[-1].fix
    assert (f"{path})" in fix, "--workspace-mode write" in fix) == (True, mode == "overlay")
    with repository.open(backend=backend, workspace_mode="write", write=[repository / path]) as box:
        run(box, line)


@SUPERVISED
@MODES
def test_the_denial_names_all_that_holds_a_folder(repository, backend, mode):
    repository.sh("mkdir src/data src/.aws; echo k > src/.aws/credentials")
    fields = {"hide": ["c.txt"], "read": [repository / "src/data"], "workspace_mode": mode}
    with repository.open(backend=backend, **fields) as box:
        [denial] = box.run("mv src lib").denials
        assert run(box, "ls -d src lib || :") == "src\n"
    for words in ("src/.env)", "src/.aws)", "src/c.txt' from hide", "src/data' from read"):
        assert words in denial.fix
    named = [repository / "src/.env", repository / "src/.aws"]
    with repository.open(backend=backend, workspace_mode="write", write=named) as box:
        run(box, "mv src lib")


@SUPERVISED
def test_a_hidden_path_cannot_be_unlocked_or_written(repository, backend):
    with repository.open(backend=backend, hide=["keys"]) as box:
        run(box, "chmod 600 a.txt; ln a.txt twin; mkdir -p keys")
        for line in ("chmod 600 .env", "chmod 700 keys", "rmdir keys", "ln .env x", "mv twin keys"):
            assert not box.run(line).ok, line
        with pytest.raises(OSError, match="denied"):
            box.files.write(".env", "W=1")


@SUPERVISED
@MODES
def test_a_rebuilt_index_still_has_the_hidden_files(repository, backend, mode):
    with repository.open(backend=backend, workspace_mode=mode, hide=["keys", "key.pem"]) as box:
        run(box, "git read-tree HEAD; echo 31 >> a.txt; git add -A; git commit -qm a")
        assert run(box, "rm .git/index; git reset -q; git status -s") == ""
        if mode == "overlay":
            box.commit()
    assert repository.sh("git status -s; git diff --name-only @~ @") == "a.txt\n"
    assert set(repository.sh("git ls-files -v").split()[::2]) == {"H"}


@SUPERVISED
@MODES
@pytest.mark.parametrize("setup", [":", "git gc -q; git update-index --index-version 4"])
def test_stash_and_reset_work_and_keep_what_is_staged_of_hidden_files(
    repository, backend, mode, setup
):
    repository.sh(
        "echo staged | tee -a key.pem keys/k keys/new; git rm -q keys/deep/k; git add -A;"
        f"echo unstaged >> key.pem; {setup}"
    )
    state = "git status -s; git ls-files -sv; cat key.pem keys/k; git fsck --no-dangling"
    before = repository.sh(state)
    with repository.open(backend=backend, workspace_mode=mode, hide=["keys", "key.pem"]) as box:
        assert run(box, "echo 31 >> a.txt; git stash -q; git diff --name-only") == ""
        assert run(box, "git stash pop -q; git diff --name-only") == "a.txt\n"
        run(box, "git add -A; git reset -q --hard")
        if mode == "overlay":
            box.commit()
    assert repository.sh(state) == before


@SUPERVISED
@MODES
def test_a_sparse_checkout_can_be_undone(repository, backend, mode):
    hide = ["keys", "src/c.txt"]
    repository.sh("mkdir docs; echo d > docs/d; git add -A; git commit -qm docs; git status")
    with repository.open(backend=backend, workspace_mode=mode, hide=hide) as box:
        assert run(box, "git sparse-checkout set other; ls docs || :") == ""
        run(box, "git sparse-checkout disable; echo 31 >> a.txt; git stash -q; git reset --hard")
        if mode == "overlay":
            box.commit()
    assert repository.sh("git status -s; git config core.sparseCheckout; ls docs") == "false\nd\n"
    assert set(repository.sh("git ls-files -v").split()[::2]) == {"H"}


@SUPERVISED
@MODES
@pytest.mark.parametrize("command", ["git switch -q side", "git reset -q --hard side"])
@pytest.mark.parametrize(("hidden", "path"), [("key.pem", "key.pem"), ("keys", "keys/k")])
def test_git_cannot_rewrite_a_hidden_file_and_a_denial_names_it(
    repository, backend, mode, command, hidden, path
):
    repository.sh(f"git switch -qc side; echo 2 > {path}; git commit -qam two; git switch -q main")
    with repository.open(backend=backend) as box:
        run(box, command)
    with repository.open(backend=backend, workspace_mode=mode, hide=[hidden]) as box:
        result = box.run(command)
    assert (path in result.stderr, path in targets(result, repository)) == (True, True)
    assert repository.sh(f"cat {path}") == "k\n"


@pytest.mark.parametrize(
    ("line", "left_out", "committed"),
    [
        ("mv b.txt .env", {".env", "b.txt"}, []),
        ("chmod 700 .aws; mv b.txt .aws", {".aws", "b.txt"}, []),
        ("mv .env b.txt", {"b.txt"}, []),
        (
            "mv src lib",
            {"lib/.env"},
            ["lib/c.txt", "lib/deep/d.txt", "src/c.txt", "src/deep/d.txt"],
        ),
        ("chmod 700 .aws; mv .aws moved; rm -f .env", set(), []),
    ],
)
def test_with_no_supervisor_a_stand_in_is_never_committed_nor_costs_work(
    repository, line, left_out, committed
):
    repository.sh("mkdir .aws; echo k > .aws/credentials")
    events = []
    with repository.open(backend="none", on_event=events.append) as box:
        run(box, line)
        assert [change.path for change in box.commit()] == committed
    assert {event.data["target"] for event in events if event.kind == "denial"} == left_out
    assert repository.sh("cat .env src/.env; test -s b.txt; find . -type f -empty") == "S=1\n" * 2


@SUPERVISED
@MODES
@pytest.mark.parametrize("command", ["rebase --autostash", "-c merge.autostash=true merge"])
def test_a_staged_edit_to_a_hidden_file_stops_an_automatic_stash_before_it_starts(
    repository, backend, mode, command
):
    repository.sh("git switch -qc side; echo 2 > b.txt; git commit -qam two; git switch -q main")
    repository.sh("echo mine > a.txt; echo staged > key.pem; git add key.pem")
    with repository.open(backend=backend, workspace_mode=mode, hide=["key.pem"]) as box:
        result = box.run(f"git {command} side")
        assert not result.ok and targets(result, repository) == {"key.pem"}
        assert run(box, "cat a.txt; ls .git | grep -i -e rebase -e merge || :") == "mine\n"
    repository.sh("git reset -q")
    with repository.open(backend=backend, workspace_mode=mode, hide=["key.pem"]) as box:
        assert run(box, f"git {command} side >&2; cat a.txt b.txt") == "mine\n2\n"
