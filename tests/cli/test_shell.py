import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RINGFENCE_POLICY", raising=False)
    return tmp_path


def shell(lines, *flags):
    command = [sys.executable, "-m", "ringfence", "shell", *flags]
    return subprocess.run(command, input=lines, capture_output=True, timeout=60)


def test_with_no_terminal_the_shell_reads_a_script_and_shows_no_prompt():
    done = shell(b"x=6\necho $((x * 7))\nexit 3\n")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"42\n", b"")


def test_per_run_limits_apply_only_if_given():
    flood = b"head -c 3000000 /dev/zero\n"
    assert len(shell(flood).stdout) == 3_000_000
    assert shell(flood, "--output", "1MiB").returncode == 137


def test_changes_wait_unless_they_are_committed(project):
    assert b"made" in shell(b"touch made\n").stderr
    assert not (project / "made").exists()
    assert shell(b"touch made\n", "--commit").returncode == 0
    assert (project / "made").exists()
