import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import leftovers
import pytest

import ringfence

HERE = Path(__file__).parent
# It confines nothing. It only marks its processes, as a real profile does.
SANDBOX_EXEC = """\
#!{python} -IS
import os, resource, sys
mark = int(next(word for word in sys.argv if word.startswith("-DMARK="))[-12:], 16)
resource.setrlimit(10, (mark, mark))
argv = sys.argv[sys.argv.index("--") + 1:]
os.execv(argv[0], argv)
"""


@pytest.fixture(scope="session")
def mac_python(tmp_path_factory):
    """An interpreter that has lost Linux's calls, as has every Python that it starts."""
    if sys.platform == "darwin":
        return sys.executable
    leftovers.require("gcc", "curl")
    top = tmp_path_factory.mktemp("mac")
    venv.create(top, symlinks=True)
    site = next(top.glob("lib/*/site-packages"))
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-O1", "-o", site / "libsystem.so", HERE / "libsystem.c"],
        check=True,
    )
    shutil.copy(HERE / "pretend_mac.py", site)
    (site / "sandbox-exec").write_text(SANDBOX_EXEC.format(python=sys.executable))
    (site / "sandbox-exec").chmod(0o755)
    ours = Path(ringfence.__file__).parent.parent
    (site / "mac.pth").write_text(f"{ours}\n{sysconfig.get_path('purelib')}\nimport pretend_mac\n")
    return top / "bin/python"


@pytest.fixture
def on_mac(mac_python, tmp_path):
    """Runs a program that must succeed, in `tmp_path`, and returns its output."""

    def run(*parts):
        code = "\n".join(map(textwrap.dedent, parts))
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        done = subprocess.run(
            [mac_python, "-c", code],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
