"""Work that lands in scratch space beside the user's folders is reported, and tools' litter isn't."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ringfence
from ringfence import Sandbox
from ringfence.sandbox.file_checks.lost_writes import MAX_REPORTED

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
]

GIT = "git -c user.name=n -c user.email=n@example.com"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=["~", "/tmp"])
def project(request, home):
    top = Path(tempfile.mkdtemp(dir="/tmp"))
    places = {"~": home / "a", "~/code": home / "code/a", "/tmp": top, "/tmp/deeper": top / "a"}
    place = places[request.param]
    place.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        f"git init -q; {GIT} commit -qm a --allow-empty", shell=True, cwd=place, check=True
    )
    yield place
    shutil.rmtree(top)


def lost(result):
    return [denial.target for denial in result.denials if denial.kind == "write"]


@pytest.mark.parametrize(
    ("project", "mode"),
    [("~", "write"), ("~/code", "overlay"), ("/tmp", "write"), ("/tmp/deeper", "write")],
    indirect=["project"],
)
def test_work_beside_the_workspace_is_reported_once(project, mode):
    feat, out = (project.parent / f"{name}{os.getpid() % 1000}" for name in ("feat", "out"))
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        result = box.run(f"git worktree add ../{feat.name} && echo work > ../{feat.name}/a").check()
        assert lost(result) == [str(feat)]
        assert f"--write {feat}" in result.denials[-1].fix
        result = box.run(f"mkdir -p ../{out.name}/a/b && touch ../{out.name}/a/b/c").check()
        assert lost(result) == [str(out)]
    assert not feat.exists() and not out.exists()


@pytest.mark.parametrize("project", ["~"], indirect=True)
@pytest.mark.parametrize("mode", ["write", "overlay"])
@pytest.mark.parametrize("start", [".", "../linked", "sub"])
def test_a_worktree_is_reported_wherever_it_lies(project, home, mode, start):
    subprocess.run("mkdir sub; git worktree add -q ../linked", shell=True, cwd=project, check=True)
    places = [f"{home}/.worktrees/a", f"{home}/.feat", f"{home}/.cache/x/b", "/tmp/tmp.x/y/c"]
    dev = ringfence.Policy.preset("dev")
    with Sandbox(dev, workspace=(project / start).resolve(), workspace_mode=mode) as box:
        for number, place in enumerate(places):
            assert lost(box.run(f"git worktree add -b b{number} {place}").check()) == [place]
        line = "git worktree add /tmp/brief && git worktree remove /tmp/brief"
        assert lost(box.run(line).check()) == []


@pytest.mark.parametrize("project", ["~"], indirect=True)
def test_a_dot_entry_is_work_unless_it_is_a_tools_own(project, home):
    line = """
        set -e; cd; for d in .archive .npm .cargo .local .m2 .ipython .git; do mkdir -p $d/a; done
        touch .archive/a/b .npm/a/b .cargo/a/b .local/a/b .m2/a/b .ipython/a/b .notes.md
        touch .python_history .lesshst .viminfo .wget-hsts .npmrc .node_repl_history .zcompdump-5
    """
    result = ringfence.run(line, workspace=project, workspace_mode="write").check()
    assert lost(result) == [f"{home}/.archive", f"{home}/.notes.md"]


@pytest.mark.parametrize("project", ["~"], indirect=True)
def test_a_hostile_record_of_a_worktree_is_ignored(project, tmp_path):
    (tmp_path / "canary").mkdir()
    (tmp_path / "canary/.git").touch()
    line = f"""
        set -e; mkdir .git/worktrees; cd .git/worktrees; mkdir a b c d; mkfifo a/gitdir
        ln -s {tmp_path}/canary /tmp/link; echo /tmp/link/.git > b/gitdir
        printf '/tmp/\\0/.git' > c/gitdir; echo {tmp_path}/canary/.git > d/gitdir
    """
    assert lost(ringfence.run(line, workspace=project).check()) == []


def test_caches_and_temp_files_go_quietly(project):
    line = """
        set -e; cd; mkdir -p .cache/pip .config/tool go/pkg empty /tmp/pytest-of-me /tmp/node-cache
        touch .history .cache/pip/a .config/tool/a go/pkg/a /tmp/pytest-of-me/a /tmp/node-cache/a
        touch /tmp/build.log "$(mktemp)" "$(mktemp -d)/a"; git init -q "$(mktemp -d)"
    """
    assert ringfence.run(line, workspace=project, workspace_mode="write").check().denials == []


def test_the_fix_keeps_the_work(home):
    (project := home / "project").mkdir()
    line, policy = "mkdir -p ../out; echo work > ../out/a", {"workspace": project}
    assert lost(ringfence.run(line, **policy).check()) == [str(home / "out")]
    (home / "out").mkdir()
    assert ringfence.run(line, write=[home / "out"], **policy).check().denials == []
    assert (home / "out/a").read_text() == "work\n"


def test_a_file_beside_a_read_grant_is_reported(home):
    (home / "data").mkdir()
    assert lost(ringfence.run(f"touch {home}/sum", read=[home / "data"])) == [str(home / "sum")]
    assert ringfence.run("touch ~/sum").check().denials == []


def test_the_report_is_bounded_and_follows_no_link(home, tmp_path):
    (project := home / "project").mkdir()
    (tmp_path / "canary").mkdir()
    (tmp_path / "canary/file").touch()
    with Sandbox(workspace=project) as box:
        line = f"cd; mkdir d; ln -s {tmp_path}/canary l; ln -s {tmp_path}/canary d/l; mkfifo p"
        assert box.run(line).check().denials == []
        assert len(lost(box.run("cd; touch $(seq 1500)").check())) == MAX_REPORTED


def test_the_command_says_what_was_lost(home, backend):
    (project := home / "project").mkdir()
    command = [sys.executable, "-m", "ringfence", "run", "--preset", "dev", "--backend", backend]
    command += ["--", "sh", "-c", "echo work > ../notes"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=30)
    assert f"write: {home}/notes; it is in the sandbox's scratch space" in done.stderr
