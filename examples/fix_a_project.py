"""Fix a failing test in a sandbox, review the change, and only then let it reach the project.

python examples/fix_a_project.py [NEW_FOLDER]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from ringfence import Sandbox

CODE = """\
def mean(numbers):
    return sum(numbers) / (len(numbers) + 1)
"""
TEST = """\
import unittest

from stats import mean


class Mean(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(mean([1, 2, 3]), 2)
"""
GIT = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com"]


def make_project(folder: Path) -> None:
    folder.mkdir()
    (folder / "stats.py").write_text(CODE)
    (folder / "test_stats.py").write_text(TEST)
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Add mean"]):
        subprocess.run([*GIT, *step], cwd=folder, check=True)


def fix(folder: Path) -> None:
    with Sandbox(workspace=folder) as box:
        print("before:", box.run("python -m unittest").stderr.splitlines()[-1])

        # An agent would ask its model for this edit.
        code = box.files.read_text("stats.py")
        box.files.write("stats.py", code.replace("(len(numbers) + 1)", "len(numbers)"))

        print("after:", box.run("python -m unittest").check().stderr.splitlines()[-1])
        print("git, inside:", box.run("git status --short").check().stdout.strip())
        print(box.diff(), end="")

        # Until this line, the real folder is as it was.
        for change in box.commit():
            print("committed:", change.kind, change.path)


def main() -> None:
    with tempfile.TemporaryDirectory() as temp:
        folder = Path(sys.argv[1]) if sys.argv[1:] else Path(temp, "project")
        make_project(folder)
        fix(folder)


if __name__ == "__main__":
    main()
