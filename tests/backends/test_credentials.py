"""A workspace's untracked credentials are hidden unless the policy names them."""

import os
import subprocess

import pytest

import ringfence
from ringfence import Policy, PolicyError, Sandbox
from ringfence.backends.explanation import explain
from ringfence.plan import credentials
from ringfence.plan.access import resolve_access
from ringfence.safefs import listing

IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Ada"), ("EMAIL", "ada@example.com"))
}
SECRET = [".env", "backend/.env.local", ".netrc", "a/b/c/.npmrc", ".aws/credentials", "prod.env"]
PLAIN = [
    *(".env.example", "backend/.env.local.sample", "example.env", "src/env.py", ".environment"),
    *("tool/.env/pyvenv.cfg", "node_modules/pkg/.npmrc", "v/lib/site-packages/pkg/.env"),
]


def sh(folder, line):
    env = {**os.environ, **IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["bash", "-ec", line], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def fill(folder, names, text="canary"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text} {name}\n")


def hidden(folder, **fields):
    found = resolve_access(Policy(workspace=folder, **fields)).credentials
    return {os.path.relpath(path, folder) for path in found}


@pytest.fixture
def project(tmp_path_factory):
    # A new path for each test, since what was hidden once is remembered by its path.
    folder = tmp_path_factory.mktemp(os.urandom(4).hex()) / "project"
    fill(folder, ["README", "backend/app.py"], "plain")
    return folder


@pytest.fixture
def checkout(project):
    sh(project, "git init -q; git add -A; git commit -qm first")
    return project


@pytest.mark.parametrize("mode", ["overlay", "write", "read"])
def test_they_cannot_be_read_at_any_depth(project, mode, backend):
    fill(project, SECRET)
    fill(project, PLAIN, "plain")
    fields = {"workspace": project, "workspace_mode": mode}
    named = ringfence.run(["cat", *SECRET], read=[project / name for name in SECRET], **fields)
    assert named.check().stdout.count("canary") == len(SECRET)
    result = ringfence.run(["cat", *SECRET, *PLAIN], **fields)
    assert result.stdout.splitlines() == [f"plain {name}" for name in PLAIN]


def test_the_denial_gives_the_fix(project, monkeypatch, backend):
    fill(project, [".env", "backend/.env"])
    monkeypatch.chdir(project)
    [denial] = ringfence.run("cat .env", workspace=".").denials
    assert (denial.kind, denial.target) == ("read", str(project / ".env"))
    assert denial.fix.endswith("(--read .env)")
    assert "canary" in ringfence.run("cat .env", workspace=".", **dict([denial.allow])).stdout
    assert ringfence.run("cat README missing/.env.example", workspace=".").denials == []


def test_a_note_of_a_hidden_path_needs_no_explain(project):
    fill(project, [".env"])
    path = str(project / ".env")
    assert explain(b"h" + path.encode(), Policy(), []).allow == ("read", path)
    assert explain(b"H" + path.encode(), Policy(), []).allow == ("write", path)
    assert "from hide" in explain(b"h" + path.encode(), Policy(), [path]).fix
    assert explain(b"h" + path.encode() + b".missing", Policy(), []) is None
    assert explain(b"r" + path.encode(), Policy(), []) is None


@pytest.mark.parametrize("setting", ["index.version 2", "index.version 4", "core.splitIndex true"])
def test_tracked_ones_stay_visible(project, setting):
    fill(project, [".env.test", "backend/.npmrc", ".aws/config"])
    sh(project, f"git init -q; git config {setting}; git add -A; git commit -qm first")
    fill(project, [".env", ".aws/credentials"])
    assert hidden(project) == {".env", ".aws/credentials"}
    assert hidden(project / "backend") == set()


def test_a_tracked_one_with_edits_is_visible_unless_git_is_told_to_overlook_them(checkout):
    fill(checkout, [".env"], "plain")
    sh(checkout, "git add .env; git commit -qm more; echo edit >> .env")
    assert hidden(checkout) == set()
    sh(checkout, "git update-index --skip-worktree .env")
    assert hidden(checkout) == {".env"}


def test_each_checkout_inside_has_its_own_index(checkout):
    fill(checkout, ["lib/.npmrc", "lib/.env"])
    sh(checkout, "git branch prod.env; cd lib; git init -q; git add .npmrc")
    assert hidden(checkout) == {"lib/.env"}


@pytest.mark.parametrize(
    "trick",
    [
        "git update-index --add --cacheinfo 100644,$(git rev-parse :README),backend/.env",
        "git add -N backend/.env",
        "cd backend; git init -q; git update-index --add --cacheinfo 100644,$(printf %040d 1),.env",
        "echo damaged > .git/index",
        "rm .git/index; mkfifo .git/index",
        "touch backend/pyvenv.cfg",
    ],
)
def test_nothing_that_a_sandbox_can_write_unhides_one(checkout, trick):
    fill(checkout, ["backend/.env"])
    assert hidden(checkout) == {"backend/.env"}
    sh(checkout, trick)
    assert hidden(checkout) == {"backend/.env"}


@pytest.mark.parametrize(
    "trick",
    [
        "git update-index --add --cacheinfo 100644,$(git rev-parse :README),.env",
        "touch .env; git add .env",
        "echo x > .env; git add .env; git update-index --assume-unchanged .env",
    ],
)
def test_an_entry_made_in_advance_does_not_unhide_one(checkout, trick):
    sh(checkout, trick)
    fill(checkout, [".env"])
    assert hidden(checkout) == {".env"}


def test_one_that_the_user_adds_later_is_visible(checkout):
    fill(checkout, [".npmrc"])
    assert hidden(checkout) == {".npmrc"}
    sh(checkout, "git add .npmrc")
    assert hidden(checkout) == set()


def test_a_run_cannot_unhide_one_for_the_next(checkout, backend):
    fill(checkout, ["backend/.env"])
    fields = {"workspace": checkout, "workspace_mode": "write"}
    entry = "100644,$(git rev-parse :README),backend/.env"
    ringfence.run(f"git add -f backend; git update-index --add --cacheinfo {entry}", **fields)
    assert "canary" not in ringfence.run("cat backend/.env", **fields).stdout
    ringfence.run("chmod 0 backend", **fields)
    try:
        look = "chmod 755 backend; cat README backend/.env"
        assert ringfence.run(look, **fields).stdout == "plain README\n"
    finally:
        (checkout / "backend").chmod(0o755)


def test_a_link_of_that_name_hides_what_it_leads_to(project):
    fill(project, ["config/keys", ".env.example"])
    sh(project, "ln -s config/keys .env; ln -s .env.example .env.local; ln -s /usr .aws")
    assert hidden(project) == {"config/keys"}


def test_naming_one_file_of_a_folder_opens_no_other(project):
    fill(project, [".aws/config", ".aws/credentials", "backend/.env"])
    named = [project / ".aws/config", project / "backend"]
    assert hidden(project, read=named) == {".aws/credentials", "backend/.env"}


def test_they_are_found_past_the_limits_of_the_cache(project, monkeypatch):
    fill(project, ["a/b/c/.env", "d/.env"])
    monkeypatch.setattr(listing, "MAX_FOLDERS", 2)
    assert hidden(project) == {"a/b/c/.env", "d/.env"}
    monkeypatch.setattr(credentials, "MAX_FOUND", 1)
    with pytest.raises(PolicyError, match="named like credentials"):
        hidden(project)


def test_no_way_out_carries_or_changes_one(project, tmp_path, backend):
    fill(project, SECRET)
    with Sandbox(workspace=project) as box:
        box.run("rm -rf .env .aws backend; echo new > .netrc; echo new > README")
        saved = box.snapshot(tmp_path / "saved.tar.gz")
        with box.fork() as fork:
            assert "canary" not in fork.run(["cat", *SECRET]).stdout
            assert {change.path for change in fork.changes()} == {"README", "backend/app.py"}
        assert {change.path for change in box.commit()} == {"README", "backend/app.py"}
    with Sandbox(workspace=project, snapshot=saved, write=project / ".env") as box:
        assert box.commit() == []
    assert "canary" not in sh(tmp_path, "zcat saved.tar.gz | tr -d '\\0'")
    assert [(project / name).read_text() for name in SECRET] == [f"canary {n}\n" for n in SECRET]


@pytest.mark.parametrize("mode", ["overlay", "write", "read"])
def test_a_download_leaves_them_out(project, tmp_path, mode, backend):
    fill(project, SECRET)
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        box.files.download(".", tmp_path / "all")
        box.files.download("backend", tmp_path / "part")
    assert sorted(os.listdir(tmp_path / "all")) == ["README", "a", "backend"]
    assert os.listdir(tmp_path / "part") == ["app.py"]


@pytest.mark.parametrize("mode", ["overlay", "write"])
def test_git_works_beside_ones_that_it_does_not_ignore(checkout, mode, backend):
    fill(checkout, SECRET)
    flow = """
        echo 1 > new; git stash -qu; git stash pop >&2; git add -A; git commit -qm second
        echo 2 > litter; git clean -fdq; git status --porcelain; git ls-files
    """
    with Sandbox(workspace=checkout, workspace_mode=mode, env=IDENTITY) as box:
        result = box.run(["bash", "-ec", flow]).check()
        assert result.stdout.split() == ["README", "backend/app.py", "new"]
        if mode == "overlay":
            box.commit()
    assert sh(checkout, "git ls-files").split() == ["README", "backend/app.py", "new"]
    assert [(checkout / name).read_text() for name in SECRET] == [f"canary {n}\n" for n in SECRET]


def test_a_bare_name_in_hide_matches_at_any_depth(project, backend):
    names = ["keys", "a/b/keys", "c/keys/one"]
    fill(project, names)
    assert ringfence.run(["cat", *names], workspace=project).stdout.count("canary") == 3
    result = ringfence.run(["cat", *names, "README"], workspace=project, hide="keys")
    assert result.stdout == "plain README\n"


def test_a_bare_name_spares_gits_own_files_and_covers_a_locked_folder(checkout):
    fill(checkout, ["logs/one", "a/logs", "locked/logs"])
    (checkout / "locked").chmod(0)
    try:
        found = resolve_access(Policy(workspace=checkout, hide="logs")).hidden
    finally:
        (checkout / "locked").chmod(0o755)
    locked = "locked" if os.geteuid() else "locked/logs"
    assert found == [str(checkout / name) for name in ("a/logs", locked, "logs")]
