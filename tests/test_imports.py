"""What a default run loads in the caller, which is the code that a reader must audit first."""

import subprocess
import sys

import matrix
import pytest

PROGRAM = """
import sys, ringfence
ringfence.run_code("pass").check()
print(*sorted(name for name in sys.modules if name.partition(".")[0] == "ringfence"))
"""


@pytest.mark.only("native")
def test_a_default_run_loads_at_most_60_modules(backend):
    command = [sys.executable, "-c", matrix.preamble(backend) + PROGRAM]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "ringfence.backends.native" in loaded
    assert len(loaded) <= 60, loaded
