"""The back end in examples/, registered by entry point as a third party's would be."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ringfence.verify.table import PROBES

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "bwrap_backend.py"
TIMED = {f"limits.{name}" for name in ("processes", "fork_bomb", "cpus", "disk_rate")}
REFUSED = {"files.noexec", "network.allowlist", "network.host_header", "network.secret"}
# Their controls depend on the host: its load, its disk, and what its kernel lets this user do.
MAY_BE_UNTESTED = {
    *("limits.cpus", "limits.disk_rate"),
    *(f"privilege.{name}" for name in "root user_namespace mount bpf io_uring keyring".split()),
}
VERIFY = """
import sys, ringfence.cli, ringfence.verify
names = sys.argv.pop(1).split()
ringfence.verify.verify.__defaults__ = ([p for p in ringfence.verify.PROBES if p.name in names],)
ringfence.cli.main()
"""


@pytest.fixture
def python(tmp_path):
    """Runs a Python that has the example installed."""
    if os.geteuid() == 0:
        pytest.skip("the example is for an ordinary user")
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    if not shutil.which("bwrap") or subprocess.run(trial).returncode:
        pytest.skip("bwrap doesn't work here")
    (info := tmp_path / "site" / "mini-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mini\nVersion: 1.0\n")
    entry = "minibwrap = bwrap_backend:MiniBwrap"
    (info / "entry_points.txt").write_text(f"[ringfence.backends]\n{entry}\n")
    shutil.copy(EXAMPLE, info.parent)
    env = {**os.environ, "PYTHONPATH": str(info.parent)}

    def run(code, *arguments):
        argv = [sys.executable, "-c", code, *arguments]
        done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def require_that_they_hold(python, names):
    said = python(VERIFY, " ".join(names), "verify", "--backend", "minibwrap", "--json")
    report = json.loads(said)
    assert report["backend"] == "minibwrap"
    assert {probe["name"] for probe in report["probes"]} == names
    for probe in report["probes"]:
        allowed = ["not applicable" if probe["name"] in REFUSED else "passed"]
        allowed += ["untested"] * (probe["name"] in MAY_BE_UNTESTED)
        assert probe["status"] in allowed, probe


def test_it_imports_only_the_public_modules():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert names - sys.stdlib_module_names == {"ringfence", "ringfence.backends.base"}


def test_it_passes_verify(python):
    require_that_they_hold(python, {probe.name for probe in PROBES} - TIMED)


@pytest.mark.timing
def test_it_passes_the_probes_that_need_the_cpu_in_time(python):
    require_that_they_hold(python, TIMED)


def test_a_hidden_file_stays_hidden_when_all_the_rest_can_be_read(python):
    python("""if 1:
        import os, pathlib, ringfence
        for name in ("open", "hidden"):
            pathlib.Path(name).write_text(name)
        command = ["cat", os.path.abspath("open"), os.path.abspath("hidden")]
        result = ringfence.run(command, backend="minibwrap", read=["/"], hide=["hidden"])
        assert result.stdout == "open" and "Permission denied" in result.stderr, result
    """)


def test_a_project_is_changed_only_by_a_commit_and_its_hidden_files_stay_hidden(python):
    python("""if 1:
        from pathlib import Path
        from ringfence import Sandbox
        Path("project/.git/hooks").mkdir(parents=True)
        Path("project/.git/HEAD").write_text("ref: refs/heads/main\\n")
        Path("project/key").write_text("secret")
        fields = {"backend": "minibwrap", "workspace": "project", "hide": ["project/key"]}
        with Sandbox(**fields) as box:
            assert box.run("echo new > new; cat key").stdout == ""
            assert not Path("project/new").exists()
            box.commit()
        assert Path("project/new").read_text() == "new\\n"
        with Sandbox(**fields, workspace_mode="write") as box:
            assert box.run("cat new key").stdout == "new\\n"
            assert "Read-only" in box.run("touch .git/hooks/pre-commit").stderr
    """)
