"""A new process each time: the command line against `srt`, and the import against no import."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

import ringfence
from benchmarks.peers import bare_python
from benchmarks.timing import Row, Skipped, paced

SRT_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
}


def rows() -> Iterator[Row]:
    for package in (ringfence, click):  # pip does this as it installs; uv and a checkout don't.
        compileall.compile_dir(package.__path__[0], quiet=2)
    # Twice a bare start is one more than it.
    for code, target in (("import ringfence", 2.0), ("from ringfence import run", None)):
        contenders = {"ringfence": code, "python -c pass": "pass"}
        calls = {name: partial(bare_python, text) for name, text in contenders.items()}
        yield Row(code, paced(calls, rounds=50 if target else 20), target)
    yield _command_line()


def _command_line() -> Row:
    if not (srt := shutil.which("srt")):
        raise Skipped("run: npm install -g @anthropic-ai/sandbox-runtime")
    script = shutil.which("ringfence", path=os.path.dirname(sys.executable))
    ours = [script] if script else [sys.executable, "-m", "ringfence"]
    with tempfile.TemporaryDirectory(prefix="ringfence-bench-") as top:
        settings, project = Path(top, "srt.json"), Path(top, "project")
        settings.write_text(json.dumps(SRT_SETTINGS))
        project.mkdir()
        run = partial(
            subprocess.run,
            cwd=project,
            env=os.environ | {"XDG_STATE_HOME": f"{top}/state"},  # for the audit log
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
        contenders = {
            "ringfence": partial(run, [*ours, "run", "--", "true"]),
            "srt": partial(run, [srt, "--settings", settings, "true"]),
        }
        return Row("ringfence run -- true, cold", paced(contenders, rounds=20), 0.25)
