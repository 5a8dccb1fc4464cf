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
        import os, pathlib, ringfence.plan.file_guard
        # Other programs' sockets and pipes could be too many to mask, or be replaced meanwhile.
        ringfence.plan.file_guard.MAX_SEARCHED = 0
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


PROJECT = """
import os, shutil, socket
from pathlib import Path
import pytest, ringfence
from ringfence import Sandbox, SandboxError, Unavailable

top, project = Path("top").resolve(), Path("top/deep/project").resolve()
(project / "conf/inner").mkdir(parents=True)
(key := project / "conf/inner/key").write_text("secret")
written = {"backend": "minibwrap", "workspace": project, "workspace_mode": "write"}

def run(command, **fields):
    return ringfence.run(["sh", "-c", command], **{"backend": "minibwrap", **fields})

if 1:"""


def test_a_protected_file_is_closed_with_the_folder_that_holds_it(python):
    python(
        PROJECT
        + """
        for name in (".git/HEAD", ".git/config", ".claude/settings.json", ".config/git/config"):
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text("# canary")
        for name in (".git/config", ".claude/settings.json"):
            assert run(f"cat {name}", **written).stdout == "# canary"
            assert run(f"cat {name}", **written, hide=[project / name.split("/")[0]]).stdout == ""
        os.environ["HOME"], config = str(project), project / ".config/git/config"
        assert run(f"cat {config}", write=[project], read=[config]).stdout == "# canary"
        assert run(f"cat {config}", write=[project]).stdout == ""
    """
    )


def test_the_folders_above_a_hidden_or_protected_path_stay_in_place(python):
    python(
        PROJECT
        + """
        run("mv conf c2 && mv c2 conf && mkdir -p .git/hooks && mv .git g2", **written).check()
        (project / "g2").rename(project / ".git")
        for folder in (".git", "conf", "conf/inner", top / "deep"):
            result = run(f"mv {folder} {folder}2", **written, write=[top], hide=[key])
            assert "busy" in result.stderr, result
        run("touch .git/new conf/inner/new", **written, hide=[key]).check()
    """
    )


@pytest.mark.parametrize("grant", ["read", "write"])
def test_the_hosts_sockets_and_fifos_are_closed_unless_named(python, grant):
    python(
        PROJECT
        + """
        import sys, ringfence.plan.file_guard
        os.chdir(project)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("socket")
        listener.listen()
        os.mkfifo("fifo")
        os.write(os.open("fifo", os.O_RDWR), b"ab")
        connect = "import socket; socket.socket(socket.AF_UNIX).connect('socket')"
        for name, command in {"socket": f'python -c "{connect}"', "fifo": "head -c1 fifo"}.items():
            command = f"cd {project} && {command}"
            run(command, **{sys.argv[1]: [top, project / name]}).check()
            result = run(command, **{sys.argv[1]: [top]})
            assert "refused" in result.stderr or "denied" in result.stderr, result
        # So many on the disk would be in sight of any sandbox that reads the temp folder.
        ringfence.plan.file_guard.MAX_MASKED = 1
        with pytest.raises(Unavailable, match="more than 1 sockets"):
            run("true", **{sys.argv[1]: [top]})
    """,
        grant,
    )


def test_hide_holds_above_the_systems_files(python):
    if not os.path.isdir("/etc/ssl/certs"):
        pytest.skip("this host has no /etc/ssl/certs")
    python(
        PROJECT
        + """
        run("ls /etc/ssl/certs").check()
        for folder in ("/etc/ssl", "/etc"):
            assert run(f"find {folder} -mindepth 1; echo ran", hide=[folder]).stdout == "ran\\n"
    """
    )


@pytest.mark.parametrize("hidden", ["conf/inner/key", "conf/inner"])
def test_the_sandbox_ends_when_the_host_replaces_a_hidden_path(python, hidden):
    python(
        PROJECT
        + """
        import sys
        def read_after_replacing(**fields):
            with Sandbox(**written, **fields) as box:
                box.run("true").check()
                shutil.rmtree(project / "old", ignore_errors=True)
                key.parent.rename(project / "old")
                key.parent.mkdir()
                key.write_text("newer")
                return box.run(["cat", str(key)]).stdout
        assert read_after_replacing() == "newer"
        hide = [project / sys.argv[1]]
        with pytest.raises(SandboxError, match="was replaced on the host"):
            read_after_replacing(hide=hide)
        assert run(f"cat {key}; echo ran", **written, hide=hide).stdout == "ran\\n"
    """,
        hidden,
    )


def test_an_overlay_inside_a_written_folder_is_closed_at_its_real_path(python):
    python(
        PROJECT
        + """
        run(f"echo allowed > {key}", write=[top]).check()
        attack = f"echo changed > {key}; mv {top}/deep {top}/moved; cat conf/inner/key"
        result = run(f"{attack}; touch {top}/beside", workspace=project, write=[top])
        assert result.stdout == key.read_text() == "allowed\\n", result
        assert (top / "beside").exists()
    """
    )


def test_a_protected_link_in_a_written_folder_is_refused(python):
    python(
        PROJECT
        + """
        (project / "link").symlink_to("conf/inner/key")
        run("ln -sf elsewhere link", **written).check()
        (project / ".envrc").symlink_to("conf/inner/key")
        with pytest.raises(Unavailable, match="can't protect the link"):
            run("ln -sf elsewhere .envrc", **written)
        run("true", workspace=project).check()
    """
    )


def test_a_new_protected_file_in_a_written_folder_is_reported(python):
    python(
        PROJECT
        + """
        assert not run("touch other", **written).denials
        denials = run("touch .envrc", **written).denials
        assert [denial.target for denial in denials] == [f"{project}/.envrc"], denials
    """
    )
