import json
import os
import random
import subprocess
import sys

import pytest

from ringfence.cli.changes import settle
from ringfence.safefs.tree import FILE, FileState
from ringfence.workspace import ignored, store
from ringfence.workspace.edits import Edit

PATTERNS = [
    *"*.log !keep.log build/ /top a/b a/**/c **/b/c a/** !a/ !a !*/ * /* a/* !a/b */".split(),
    *r"?.py [ab] [!a].py [[:digit:]]* \#x \!x #x a/**/ **/ ** b/ !b/c é ?? [ a//b / !".split(),
    *("sp\\ ", "top  ", " top", "top\t", "\\", "a**", "*.*.*"),
]
NAMES = "a b c build top x.log keep.log a.py b.py 1x #x !x é [ a.b.c A.LOG".split()
NAMES += ["sp ", " top", "top\t", "new\nline.log"]
VENV = "mkdir -p .venv/lib; for n in $(seq 40); do echo dependency > .venv/lib/$n.py; done"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def ours(root, paths):
    edits = [Edit(path, None, FileState(FILE)) for path in paths]
    return set(ignored.find(edits, edits, str(root), lambda *_: b""))


def gits(root, paths):
    listed = "".join(f"./{path}\0" for path in paths).encode()
    command = ["git", "check-ignore", "-z", "--stdin"]
    done = subprocess.run(command, cwd=root, input=listed, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return {os.fsdecode(path)[2:] for path in done.stdout.split(b"\0")[:-1]}


def test_random_rules_match_what_git_check_ignore_does(project, tmp_path):
    project.sh("git init -q; mkdir -p a/b ../config/git")
    files = [".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"]
    chance, matched = random.Random(1), 0
    for _ in range(60):
        rules = {}
        for name in (*files, "../config/git/ignore"):
            rules[name] = chance.sample(PATTERNS, chance.randrange(4))
            text = chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n"]).join(rules[name])
            (project / name).write_bytes(text.encode())
        paths = {
            "/".join([*chance.choices(NAMES[:4], k=chance.randrange(4)), chance.choice(NAMES)])
            for _ in range(150)
        } - {"a", "a/b"}
        found = ours(project.path, paths)
        assert found == gits(project.path, paths), rules
        matched += len(found)
    assert 1000 < matched < 6000


def test_the_rules_above_a_subfolder_and_in_settings_count(project, tmp_path):
    (tmp_path / "gitconfig").write_text("[include]\npath = more\n")
    (tmp_path / "more").write_text(f"[core]\nexcludesFile = {tmp_path}/mine\nignoreCase\n")
    (tmp_path / "mine").write_text("*.swp\n")
    project.sh(
        "git init -q; printf '*.log\\n/src/out\\n' > .gitignore; touch src/tracked.log;"
        "git add -f src/tracked.log; git update-index --split-index; rm src/tracked.log"
    )
    paths = ["a.LOG", "out/x", "deep/out/x", "a.swp", "tracked.log", "a.py"]
    expected = {"a.LOG", "out/x", "a.swp"}
    assert ours(project / "src", paths) == gits(project / "src", paths) == expected


def test_each_work_tree_has_its_own_rules(project):
    project.sh(
        "git init -q; echo '*.log' > .gitignore; echo '*.tmp' > .git/info/exclude; git add .;"
        "git commit -qm first; git worktree add -q ../linked;"
        "git init -q src; echo '*.o' > src/.gitignore"
    )
    assert ours(project.path, ["src/a.log", "src/a.o", "a.o"]) == {"src/a.o"}
    assert ours(project.path.parent / "linked", ["a.log", "a.tmp", "a.o"]) == {"a.log", "a.tmp"}


def test_a_repository_that_ignores_the_whole_workspace_hides_nothing(project, monkeypatch):
    project.sh("git init -q; printf 'deep/\\n*.py\\n' > .gitignore")
    assert ours(project / "src", ["a.py"]) == {"a.py"}
    assert ours(project / "src/deep", ["a.py"]) == set()
    monkeypatch.setenv("HOME", str(project.path))
    assert ours(project / "src", ["a.py"]) == set()


def test_rules_that_cannot_be_used_hide_nothing(project):
    project.sh(
        "git init -q; printf '*.log\\n*a*a*a*a*a*a*a*a*b\\n' > .gitignore; mkfifo src/.gitignore;"
        "truncate -s 2M empty/.gitignore"
    )
    assert ours(project.path, ["src/a.log", "empty/a.log", "a" * 250]) == {"src/a.log"}
    project.sh("echo junk > .git/index")
    assert ours(project.path, ["src/a.log"]) == set()


@pytest.fixture
def repository(project):
    project.sh(
        "git init -q; printf '.venv\\n*.log\\nlogs\\n.envrc\\n' > .gitignore; echo old > old.log;"
        "git add .; git commit -qm first"
    )
    yield project
    for summary in store.summaries(str(project.path)):
        store.discard(summary)
    store.sweep()


def in_patch(text):
    return [line.split(" b/")[1] for line in text.splitlines() if line.startswith("diff --git")]


@pytest.mark.usefixtures("backend")
def test_ignored_files_are_left_out_of_the_patch_and_committed(repository):
    with repository.open() as box:
        box.run(f"{VENV}; echo fix > b.txt").check()
        assert in_patch(box.diff()) == ["b.txt"]
        assert len(in_patch(box.diff(ignored=True))) == len(box.changes()) == 41
        box.commit()
    assert (repository / ".venv/lib/40.py").read_text() == "dependency\n"


@pytest.mark.usefixtures("backend")
def test_a_sandbox_cannot_hide_a_file_from_the_patch(repository):
    with repository.open() as box:
        box.run(
            "echo one >> .gitignore; echo two >> .git/info/exclude; mkdir env;"
            "echo '*' > env/.gitignore; echo x | tee one two env/a .envrc old.log added.log new.log;"
            "git add -f added.log"
        ).check()
        shown = ".envrc .gitignore added.log env/.gitignore env/a old.log one two"
        assert sorted(in_patch(box.diff())) == shown.split()


@pytest.mark.usefixtures("backend")
@pytest.mark.once
def test_listings_give_an_ignored_folder_one_line(repository, capsys):
    def diff(*flags):
        command = [sys.executable, "-m", "ringfence", "diff", *flags]
        return subprocess.run(command, cwd=repository.path, capture_output=True, text=True)

    with repository.open() as box:
        box.run(f"{VENV}; seq 2 32 > a.txt; echo x > blob; touch src/1.log src/2.log").check()
        settle(box, commit=False, quiet=False)
    folders = [
        "added    .venv/ (40 files, ignored by git)",
        "added    src/ (2 files, ignored by git)",
    ]
    listing = [line.removeprefix("ringfence:   ") for line in capsys.readouterr().err.splitlines()]
    assert listing[1:-1] == ["modified a.txt", "modified blob", *folders]
    plain = diff()
    assert in_patch(plain.stdout) == ["a.txt", "blob"]
    assert folders[0] in plain.stderr and "--ignored" in plain.stderr
    assert len(in_patch(diff("--ignored").stdout)) == 44
    assert [line.strip() for line in diff("--stat").stdout.splitlines()] == [
        "a.txt | +2 -1",
        "blob  | binary",
        "2 files changed, 2 insertions(+), 1 deletion(-)",
        *folders,
    ]
    data = json.loads(diff("--stat", "--json").stdout)
    assert data["stat"][0] == {"path": "a.txt", "added": 2, "removed": 1}
    assert data["ignored"] == [{"folder": ".venv", "count": 40}, {"folder": "src", "count": 2}]
