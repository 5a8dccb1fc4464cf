import os
import stat
import subprocess
from pathlib import Path

import pytest

from ringfence import Sandbox

IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Ada"), ("EMAIL", "ada@example.com"))
}


class Project:
    """A folder on the host, and the user's own ways of looking at it."""

    def __init__(self, path):
        self.path = path

    def __truediv__(self, name):
        return self.path / name

    def sh(self, line, stdin=b""):
        env = {**os.environ, **IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull}
        done = subprocess.run(
            ["bash", "-ec", line], cwd=self.path, env=env, input=stdin, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def open(self, **fields):
        return Sandbox(workspace=self.path, env=IDENTITY, **fields)

    def tree(self, as_git=False):
        found = {}
        for folder, folders, files in os.walk(self.path):
            for path in (Path(folder, name) for name in folders + files):
                name, mode = str(path.relative_to(self.path)), path.lstat().st_mode
                if stat.S_ISLNK(mode):
                    found[name] = os.readlink(path)
                elif stat.S_ISREG(mode):
                    found[name] = [mode & (0o100 if as_git else 0o7777), path.read_bytes().hex()]
                elif not as_git:
                    found[name] = None
        return found

    def copy(self):
        self.sh("rm -rf ../copy; cp -a . ../copy")
        return Project(self.path.parent / "copy")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    made = Project(tmp_path / "project")
    made.sh(
        "mkdir -p src/deep empty; seq 30 > a.txt; echo b > b.txt; echo c > src/c.txt;"
        "echo d > src/deep/d.txt; ln -s a.txt link; printf 'x\\0y' > blob"
    )
    return made


@pytest.fixture
def listing():
    return lambda changes: {change.path: change.kind for change in changes}
