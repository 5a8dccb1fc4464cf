import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "fix_a_project.py"


def test_the_fix_is_shown_and_then_reaches_the_project(tmp_path):
    project = tmp_path / "project"
    shown = subprocess.check_output([sys.executable, EXAMPLE, project], text=True)
    assert shown.startswith("before: FAILED (failures=1)\nafter: OK\n")
    assert shown.endswith("+    return sum(numbers) / len(numbers)\ncommitted: modified stats.py\n")
    assert subprocess.check_output(["git", "status", "--short"], cwd=project) == b" M stats.py\n"
    assert subprocess.run([sys.executable, "-m", "unittest"], cwd=project).returncode == 0
