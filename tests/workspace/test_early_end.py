"""A sandbox that ends before its owner closes it keeps its unreviewed work."""

import json
import os
import subprocess
import sys

import leftovers
import pytest

from ringfence import SandboxError, loop

pytestmark = pytest.mark.usefixtures("backend")
local = pytest.mark.only("native", "landlock", "bubblewrap")

# The command line, with a fault that is put in first.
FAULTY = """
import errno, sys
from ringfence.workspace import staging
from ringfence.cli import foreground, main
from ringfence import loop

def full(*_):
    raise OSError(errno.ENOSPC, "full")

def die(process, _):
    next(process.output())
    with loop.lock:
        process._wrapped._session.connection.box.kill()
    return process.wait()

exec(sys.argv.pop(1))
main()
"""


def cli(project, *arguments, fault=""):
    command = [sys.executable, "-c", FAULTY, fault, *arguments]
    return subprocess.run(
        command, cwd=project.path, input="", capture_output=True, text=True, timeout=60
    )


def expire(box):
    with loop.lock:
        box._wrapped._session._expire()


@local
def test_changes_can_be_committed_after_the_lifetime(project, listing):
    name = f"29.{os.getpid()}"

    def is_running():
        return not subprocess.run(["pgrep", "-fx", f"sleep {name}"], capture_output=True).returncode

    with project.open(lifetime="1h") as box:
        box.run("echo work > w; rm b.txt").check()
        process = box.spawn(f"setsid sleep {name} & wait")
        assert leftovers.eventually(is_running)
        expire(box)
        assert leftovers.eventually(lambda: not is_running())
        assert process.wait().reason == "lifetime"
        with pytest.raises(SandboxError, match="lifetime"):
            box.run("true")
        assert listing(box.changes()) == {"w": "added", "b.txt": "deleted"}
        assert "+work" in box.diff()
        box.commit()
    assert (project / "w").read_text() == "work\n"
    with pytest.raises(SandboxError):
        box.changes()


@local
def test_a_sandbox_with_no_work_to_keep_is_freed_by_its_lifetime(project):
    with project.open(lifetime="1h", workspace_mode="read") as box:
        expire(box)
        assert leftovers.eventually(lambda: box._wrapped._session.connection.released)


@pytest.mark.only("native", "landlock")
def test_held_files_are_kept_after_the_lifetime(project):
    with project.open(lifetime="1h", workspace_mode="write", on_event=lambda event: None) as box:
        next(box.spawn("echo work > .envrc; echo done; sleep 20").output())
        expire(box)
    assert "+work" in cli(project, "diff").stdout


@local
@pytest.mark.parametrize("flags", [[], ["--commit", "--json"]])
@pytest.mark.timing
def test_the_command_keeps_a_set_at_the_end_of_the_lifetime(project, flags):
    done = cli(project, "run", "--lifetime", "3s", *flags, "sh", "-c", "echo work > w; sleep 20")
    assert done.returncode == 137, done.stderr
    assert not flags or json.loads(done.stdout)["changes"]["id"]
    assert "+work" in cli(project, "diff").stdout
    assert not (project / "w").exists()


@local
def test_the_command_keeps_a_set_if_the_sandbox_dies(project):
    line = "echo work > w; echo done; sleep 20"
    done = cli(project, "run", "sh", "-c", line, fault="foreground.stream_output = die")
    assert done.returncode == 125 and "the sandbox died" in done.stderr
    assert "+work" in cli(project, "diff").stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_status_is_not_0_if_no_change_could_be_kept(project, flags):
    run = ["run", *flags, "sh", "-c", "echo work > a.txt"]
    assert cli(project, *run).returncode == 0
    done = cli(project, *run, fault="staging.Batch.add = full")
    assert done.returncode == 125 and "a.txt" in done.stdout + done.stderr
