"""The command that a message gives for a missing extra. test_install.py runs it for real."""

import importlib.util
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from ringfence import extras

ROOT = Path(__file__).parents[2]
FOR_DEVELOPERS = {"all", "bench", "fuzz", "lint", "test"}
PIP = "PYTHON -P -m pip install"


def test_the_requirements_are_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    assert {n: r for n, r in declared.items() if n not in FOR_DEVELOPERS} == extras.REQUIREMENTS


@pytest.mark.skipif(sys.platform == "win32", reason="the quoting is a POSIX shell's")
@pytest.mark.parametrize(
    ("mark", "installers", "command"),
    [
        ("my env/pyvenv.cfg", "pip uv", PIP),
        ("my env/pyvenv.cfg", "uv", "uv pip install --python PYTHON"),
        ("my env/pyvenv.cfg", "", f"PYTHON -P -m ensurepip && {PIP}"),
        ("tools/ringfence/uv-receipt.toml", "", "uv pip install --python PYTHON"),
        ("venvs/ringfence-2/pipx_metadata.json", "pip", "pipx inject ringfence-2"),
        (".cache/0a1b/pipx_metadata.json", "pip", PIP),
    ],
)
def test_the_command_fits_the_installation(tmp_path, monkeypatch, mark, installers, command):
    mark = tmp_path / mark
    mark.parent.mkdir(parents=True)
    mark.touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(mark.parent))
        patch.setattr(sys, "executable", "/my env/python")
        patch.setattr(importlib.util, "find_spec", lambda name: name in installers)
        patch.setattr(shutil, "which", lambda name: name in installers)
        given = extras.install_command("docker")
    assert given == command.replace("PYTHON", "'/my env/python'") + ' "docker>=7"'


def test_nothing_advises_our_name_on_the_index():
    advice = re.compile(r"""(install|inject|add|uvx)( -\S+)* ["']?ringfence(\[|["'`\n])""")
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert files and not [str(file) for file in files if advice.search(file.read_text("utf-8"))]
