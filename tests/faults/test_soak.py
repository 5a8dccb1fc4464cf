import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
def test_a_short_soak_finds_no_wrong_answer_hang_or_leak():
    argv = [sys.executable, "-m", "benchmarks.soak", "100"]
    done = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "\n100 runs on " in done.stdout and ", 0 problems" in done.stdout
