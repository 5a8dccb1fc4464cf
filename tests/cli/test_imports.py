"""No module that a sandbox leaves in its workspace is imported on the host."""

import os
import subprocess
import sys

import pytest

# What `python -m` imports before it gets to us.
STARTING = "import runpy, sys; print(*sys.modules)"
OTHERS = {"click", "colorama", "h11", "msgspec", "org", "pathspec", "RestrictedPython", "rich"}
PLANT = """
for name in {names!r}:
    with open(name + ".py", "w") as file:
        file.write("open({canary!r}, 'a').write(__name__ + ' ')")
"""
CALLER = """
import sys, ringfence
with ringfence.Sandbox(workspace=".", workspace_mode="write", backend=sys.argv[1]) as box:
    box.run_code(sys.argv[2]).check()
long = "x = 1\\n" * 4000 + "print(6 * 7)"  # It is checked in another process.
print(ringfence.run_code(long, restricted=True, audit="default", backend=sys.argv[1]).stdout, end="")
ringfence.backends.selection.names()  # It reads the entry points.
import mine
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def planting(project):
    names = sorted({*sys.stdlib_module_names, *OTHERS} - {*python(project, "-c", STARTING).split()})
    return PLANT.format(names=names, canary=str(project.parent / "canary"))


def python(project, *arguments, **env):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=project,
        env=os.environ | env,
        input="",
        capture_output=True,
        text=True,
    )
    canary = project.parent / "canary"
    assert (canary.read_text() if canary.exists() else "") == ""
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("search", ["", "."], ids=["plain", "PYTHONPATH"])
def test_the_command_imports_nothing_from_the_working_folder(project, backend, search):
    python(project, "-c", planting(project))
    ours = ["-m", "ringfence"]
    run = ["run", "--backend", backend, "--", "sh", "-c", "echo 42 > new"]
    python(project, *ours, *run, PYTHONPATH=search)
    assert "+42\n" in python(project, *ours, "diff", PYTHONPATH=search)
    with pytest.raises(AssertionError, match="click"):
        python(project, "-c", "import click")


@pytest.mark.parametrize("start", [["-c", CALLER], ["caller.py"]], ids=["-c", "script"])
def test_the_library_imports_nothing_that_a_sandbox_wrote_but_its_caller_may(
    project, backend, start
):
    pytest.importorskip("RestrictedPython")
    (project / "caller.py").write_text(CALLER)
    (project / "mine.py").write_text("print('mine')")
    assert python(project, *start, backend, planting(project)) == "42\nmine\n"
