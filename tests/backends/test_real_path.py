"""A program finds the workspace at its real path, even where that is a copy."""

import os
import shutil
import subprocess
import sys

import pytest

from ringfence import Sandbox

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "src/deep").mkdir(parents=True)
    (folder / "src/a").write_text("old\n")
    return folder


def test_every_way_to_ask_gives_the_real_path(project):
    with Sandbox(workspace=project) as box:
        assert box.cwd == str(project)
        line = """
            pwd; pwd -P; readlink /proc/self/cwd; realpath src/..; cd src/deep; cd -P ../..; /bin/pwd
            dirname $(readlink /proc/self/fd/3 3< src); cd ..; cd project; pwd -P
            cp /bin/readlink r; dirname $(./r /proc/self/exe); python -c 'import os; print(os.getcwd())'
            printf '#!/bin/sh\\ndirname $0' > s; chmod +x s; $PWD/s
        """
        assert box.run(line).check().stdout.split() == [str(project)] * 10


@pytest.mark.parametrize("made", ["before", "inside"])
def test_a_link_by_the_real_path_leads_to_the_sandboxs_own_file(project, made):
    links = "ln -s $PWD/src/a file; ln -s $PWD/src folder; ln -s ../project/src/a round"
    if made == "before":
        subprocess.run(links, shell=True, cwd=project, check=True)
    with Sandbox(workspace=project) as box:
        box.run(links if made == "inside" else "true").check()
        line = "echo newer > file; cat src/a folder/a round; stat -Lc %s file; echo b > folder/b"
        assert box.run(line).check().stdout.split() == ["newer"] * 3 + ["6"]
        assert (project / "src/a").read_text() == "old\n"
        box.commit()
    assert os.readlink(project / "file") == f"{project}/src/a"
    assert (project / "folder/b").read_text() == "b\n"


def test_a_virtual_environment_works_inside_and_after_its_commit(project):
    line = """
        python -m venv --without-pip .venv
        printf "#!$PWD/.venv/bin/python -u\\nimport sys; print(sys.prefix, *sys.argv)" > .venv/bin/tool
        chmod +x .venv/bin/tool; .venv/bin/tool 'a b'; . .venv/bin/activate; tool
    """
    venv = f"{project}/.venv"
    with Sandbox(workspace=project) as box:
        said = box.run(line).check().stdout
        assert said == f"{venv} .venv/bin/tool a b\n{venv} {venv}/bin/tool\n"
        box.commit()
    assert subprocess.check_output([f"{venv}/bin/tool"], text=True) == f"{venv} {venv}/bin/tool\n"
    assert venv in (project / ".venv/bin/activate").read_text()


@pytest.mark.parametrize("name", ["src", "src/deep", "src/a"])
def test_a_grant_inside_the_workspace_is_no_link(project, name):
    git = "git -c user.name=a -c user.email=a@example.com"
    start = f"echo d > src/deep/d; git init -q; git add -A; {git} commit -qm one"
    subprocess.run(start, shell=True, cwd=project, check=True)
    with Sandbox(workspace=project, read=[project / name]) as box:
        result = box.run("echo n > n; git add -A; git status --short; cat src/a src/deep/d; ls src")
        assert result.check().stdout.split() == ["A", "n", "old", "d", "a", "deep"]
        assert not box.run(["touch", name]).ok


def test_a_folder_of_the_hosts_can_be_renamed(project):
    (project / "src/deep").chmod(0o750)
    with Sandbox(workspace=project) as box:
        box.run_code("import os; os.mkdir('in'); os.rename('src', 'in/lib')").check()
        assert box.run("ls . in/lib; stat -c %a in/lib/deep").stdout.split() == (
            ".: in in/lib: a deep 750".split()
        )
        box.commit()
    assert (os.listdir(project), (project / "in/lib/a").read_text()) == (["in"], "old\n")


@pytest.mark.parametrize("mode", ["overlay", "write"])
def test_a_path_taken_a_name_at_a_time_leads_to_the_same_place(project, mode):
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        line = (
            'for top in $PWD ~ "${TMPDIR:-/tmp}"; do mkdir -p $top/q/r; echo x > $top/q/r/f; done'
        )
        box.run(f"set -e; {line}").check()
        if mode == "overlay":
            box.commit()
    assert (project / "q/r/f").read_text() == "x\n"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_caller_that_is_traced_starts_there_too(project, backend):
    run = [sys.executable, "-m", "ringfence", "run", "--backend", backend, "--", "/bin/pwd"]
    trace = ["strace", "-f", "-e", "trace=none", "-o", os.devnull]
    done = subprocess.run([*trace, *run], cwd=project, capture_output=True, text=True)
    assert done.stdout == f"{project}\n", done.stderr
