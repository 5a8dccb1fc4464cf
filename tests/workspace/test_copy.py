"""The workspace where a back end has no overlay, and works on a copy."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from ringfence import Conflict, Policy, PolicyError, Sandbox
from ringfence.backends.directories import Directories
from ringfence.plan.access import resolve_access
from ringfence.safefs import copying
from ringfence.workspace import Transaction
from ringfence.workspace.baseline import Baseline

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("landlock", "firejail", "basic", "none"),
    pytest.mark.harmless,
]


def transaction_on(directories, root=None):
    fd, manifest, _ = directories.open_layer()
    baseline = Baseline(2**63, {})
    return Transaction(
        layer=fd, root=root, baseline=baseline, protected=lambda _: False, limit=None, manifest=manifest
    )  # fmt: skip


def test_the_copy_keeps_modes_times_and_links(project):
    project.sh("chmod 751 b.txt; touch -h -d @1000 b.txt link src; chmod 555 src")
    look = r"find . -mindepth 1 -printf '%p %y %m %T@ %l\n' | LC_ALL=C sort"
    with project.open() as box:
        assert box.run(look).stdout == project.sh(look)
        assert box.changes() == []


def test_an_edit_at_once_that_forges_size_and_time_is_seen(project, listing, tmp_path):
    policy, before = Policy(workspace=project.path), (project / "b.txt").stat()
    for _ in range(20):  # With no sandbox to start, the edit comes within a tick of the clock.
        directories = Directories(policy, resolve_access(policy), str(tmp_path))
        Path(directories.cwd, "b.txt").write_text("x\n")
        os.utime(f"{directories.cwd}/b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
        transaction = transaction_on(directories, str(project.path))
        assert listing(transaction.changes()) == {"b.txt": "modified"}
        transaction.close()


def test_what_the_user_does_meanwhile_is_no_change(project):
    with project.open() as box:
        project.sh("echo y > a.txt; echo y > src/mine; rm -r b.txt src/deep")
        assert box.changes() == []


def test_a_folder_that_comes_back_after_its_removal_was_committed_is_added(project, listing):
    with project.open() as box:
        box.run("mv src $TMPDIR").check()
        assert set(listing(box.commit()).values()) == {"deleted"}
        box.run("mv $TMPDIR/src .").check()
        assert listing(box.commit()) == {"src/c.txt": "added", "src/deep/d.txt": "added"}


@pytest.mark.parametrize("then", ["", "echo x > src", "mkdir -p src/deep; echo x > src/deep/d.txt"])
def test_a_hidden_file_is_never_copied_shown_or_deleted(project, listing, tmp_path, then):
    project.sh("echo canary > src/deep/d.txt")
    policy = Policy(workspace=project.path, hide=[project / "src/deep/d.txt"])
    directories = Directories(policy, resolve_access(policy), str(tmp_path))
    assert "canary" not in project.sh(
        f"cd {directories.cwd}; grep -rs . || true; rm -rf src; {then}"
    )
    transaction = transaction_on(directories, str(project.path))
    assert "src/deep/d.txt" not in listing(transaction.changes())
    assert "canary" not in transaction.diff()
    if then == "echo x > src":
        with pytest.raises(Conflict):
            transaction.commit()
    else:
        assert listing(transaction.commit()) == {"src/c.txt": "deleted"}
    transaction.close()
    assert (project / "src/deep/d.txt").read_text() == "canary\n"


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_DEPTH", "MAX_BYTES"])
def test_too_large_a_workspace_is_refused_with_the_way_out(project, monkeypatch, limit):
    monkeypatch.setattr(copying, limit, 1)
    monkeypatch.setattr(copying, "_FICLONE", 0)
    with pytest.raises(PolicyError, match=r'^workspace: .* more than 1.*workspace_mode="write"'):
        project.open()


@pytest.mark.only("landlock", "firejail", "basic")
def test_what_was_copied_or_only_moved_takes_none_of_disk(project, listing):
    project.sh("head -c 30M /dev/zero > src/big")
    with project.open(disk="2MiB") as box:
        box.files.write("new", b"x" * (1 << 20))
        box.run("mv src lib").check()
        assert listing(box.changes())["lib/big"] == "added"


def test_either_name_of_the_workspace_leads_to_the_copy(project, listing):
    before = project.tree()
    with project.open() as box:
        box.files.write(project / "src/new", "x")
        box.run("rm c.txt", cwd=project / "src").check()
        assert project.tree() == before
        named = [f"{box.cwd}/src/new", project / "src/c.txt"]
        assert listing(box.commit(named)) == {"src/new": "added", "src/c.txt": "deleted"}


def test_git_in_a_linked_worktree_writes_the_real_repository_only_by_a_commit(project, listing):
    project.sh("git init -q; git add .; git commit -qm first; git worktree add -q ../linked")
    linked, before = type(project)(project.path.parent / "linked"), project.tree()
    with linked.open() as box, box.fork() as branch:
        for each in (branch, box):
            line = "echo x > b.txt; git commit -qam second; git log --format=%s; git status -s"
            assert each.run(line).check().stdout == "second\nfirst\n"
            changed = listing(each.changes())
            assert changed[".git/refs/heads/linked"] == "modified"
            assert [path for path in changed if not path.startswith(".git/")] == ["b.txt"]
        path = box.snapshot(project.path.parent / "saved")
    with linked.open(snapshot=path) as box:
        assert listing(box.commit()) == {"b.txt": "modified"}
    assert project.tree() == before
    assert linked.sh("git status -s") == " M b.txt\n"


def test_a_written_folder_inside_the_workspace_is_the_real_one(project):
    with project.open(write=[project / "empty"]) as box:
        box.run("echo x > empty/out").check()
        assert (project / "empty/out").exists() and box.changes() == []


def test_locked_files_come_out_for_an_ordinary_user(listing):
    top = tempfile.mkdtemp()
    os.chmod(top, 0o777)
    policy, caller = Policy(), os.geteuid()
    os.seteuid(caller or 65534)
    try:
        directories = Directories(policy, resolve_access(policy), top)
        locked = [Path(directories.cwd, name) for name in ("d/e/f", "d/e", "d")]
        locked[1].mkdir(parents=True)
        locked[0].write_text("hid\n")
        for path, mode in zip(locked, (0, 0o400, 0), strict=True):
            path.chmod(mode)
        transaction = transaction_on(directories)
        assert listing(transaction.changes()) == {"d/e/f": "added"}
        assert "+hid\n" in transaction.diff()
        transaction.close()
        for path, mode in zip(locked[::-1], (0, 0o400, 0), strict=True):
            assert path.stat().st_mode & 0o777 == mode
            path.chmod(0o700)
    finally:
        os.seteuid(caller)
        shutil.rmtree(top)


@pytest.fixture
def environment(tmp_path):
    """A virtual environment of the user's, with the caller's pip and a command of its own."""
    pip = pytest.importorskip("pip")
    venv.create(top := tmp_path / "env", symlinks=True)
    site = next(top.glob("lib/*/site-packages"))
    (site / "pip.pth").write_text(f"{Path(pip.__file__).parents[1]}\n")
    (top / "bin/show").write_text(f"#!{top}/bin/python\nimport canary; print(canary.x)\n")
    (top / "bin/show").chmod(0o755)
    return top, site


def every_way(box):
    code = "import canary; print(canary.x)"
    results = box.run_code(code), box.run_cell(code), box.run(["python", "-c", code])
    return {result.check().stdout for result in (*results, box.run("show"))}


def test_pip_upgrades_a_package_of_the_users_without_touching_it(environment, tmp_path):
    top, site = environment

    def package(version):
        info = f"canary-{version}.dist-info"
        return {
            "canary.py": f"x = {version}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: canary\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "canary.py,,\n",
        }

    for name, text in package(1).items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    with zipfile.ZipFile(path := tmp_path / "canary-2-py3-none-any.whl", "w") as wheel:
        for name, text in package(2).items():
            wheel.writestr(name, text)
    with Sandbox(python=top / "bin/python") as box:
        box.files.upload(path, path.name)
        assert box.run("show").stdout == "1\n"
        box.run(["pip", "install", "--no-index", path.name]).check()
        assert every_way(box) == {"2\n"}
    assert (site / "canary.py").read_text() == "x = 1"


def test_an_editable_project_is_imported_from_the_copy(environment, project):
    top, site = environment
    (site / "project.pth").write_text(f"{project / 'src'}\n")
    (project / "src/canary.py").write_text("x = 1")
    with project.open(python=top / "bin/python") as box:
        box.files.write("src/canary.py", "x = 2")
        assert every_way(box) == {"2\n"}


def test_the_command_line_keeps_the_changes_and_commits_them_later(project, backend):
    def cli(*arguments):
        command = [sys.executable, "-m", "ringfence", *arguments]
        return subprocess.check_output(command, cwd=project.path, text=True, timeout=60)

    cli("run", "--backend", backend, "--", "sh", "-c", "echo x > b.txt; rm a.txt")
    assert (project / "a.txt").exists() and "-b\n+x\n" in cli("diff")
    cli("commit")
    assert (project / "b.txt").read_text() == "x\n" and not (project / "a.txt").exists()
