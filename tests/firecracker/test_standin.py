"""The whole path but for Firecracker itself, which `standin.py` replaces with emulated QEMU."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hosts import verdict, vm

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(4200 if os.environ.get("RINGFENCE_TEST_PROBES") else 660)


@pytest.fixture
def programs(tmp_path):
    if os.uname().machine != "x86_64":
        pytest.skip("the stand-in's board is x86-64")
    verdict.require(vm.missing())
    (folder := tmp_path / "programs").mkdir()
    for name in ("firecracker", "jailer"):
        shutil.copy(HERE / "standin.py", folder / name)
    return folder


@pytest.fixture
def caller(programs, tmp_path):
    """Runs Python in a process whose `firecracker` is in `programs`, and returns what it printed."""

    def run(code, pretend=True, **variables):
        env = os.environ | variables
        env |= {"PYTHONPATH": str(HERE / "site")} if pretend else {}
        env |= {"RINGFENCE_TEST_FIRECRACKER": str(programs), "RINGFENCE_POOL_SIZE": "0"}
        env |= {"RINGFENCE_VM_KERNEL": str(vm.KERNEL / "6.1")}
        code = textwrap.indent(textwrap.dedent(code), "    ")
        code = (
            f"import ringfence\ntry:\n{code}\nexcept ringfence.Unavailable as error: print(error)"
        )
        done = subprocess.run(
            [sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


TRUE = 'ringfence.run("true", backend="firecracker")'


def test_a_sandbox_boots_under_the_jailer_and_its_workspace_comes_back(caller, tmp_path):
    (project := tmp_path / "project").mkdir()
    for path in (project / "a", project / "gone", tmp_path / "canary"):
        path.write_text("old\n")
    said = caller('''
        import glob, os
        from ringfence import state
        inside = """if 1:
            import os
            with open("a", "a") as file: file.write("new\\\\n")
            os.mkdir("d"); os.remove("gone"); os.symlink("../a", "d/link")
            with open("big", "wb") as file: file.write(b"x" * 700_000)
            os.rename("big", "d/big"); os.chmod("a", 0o700); os.utime("a", (5, 7))
            print(os.uname().release[:4], os.getuid(), sorted(os.listdir()), os.stat("a").st_mtime)
            print(len(open("d/big").read()), os.path.exists("../canary"))
        """
        jails = f"{state.state_folder('scratch')}/*/*.machine"
        with ringfence.Sandbox(backend="firecracker", workspace="project") as box:
            print(box.run_code(inside, timeout=300, cpu_time=300).check().stdout, end="")
            print(len(glob.glob(f"{jails}/firecracker/*/root/firecracker")), os.listdir("project").count("d"))
            box.commit()
    ''')
    assert said == "6.1. 1000 ['a', 'd'] 7.0\n700000 False\n1 0\n"
    assert (project / "d/link").read_text() == "old\nnew\n"
    assert (project / "d/big").read_bytes() == b"x" * 700_000
    assert not (project / "gone").exists()


def test_nothing_runs_until_the_probes_have_passed(caller, programs):
    (programs / "firecracker").write_text("#!/usr/bin/sh\necho no KVM today; exit 1\n")
    said = caller(TRUE, RINGFENCE_TEST_PROBES="1")
    assert "the confinement probes did not pass on firecracker" in said
    assert "no KVM today" in said


def test_root_is_refused_without_the_jailer(caller, programs):
    (programs / "jailer").unlink()
    assert "only under its jailer" in caller(TRUE)


def test_forced_emulation_rules_it_out(caller, programs):
    found = f"from ringfence.backends import programs; programs.FOLDERS = [{str(programs)!r}]"
    assert "firecracker can't emulate" in caller(f"{found}; {TRUE}", pretend=False)


@pytest.mark.parametrize("field", ["host_network=True", "devices=['/dev/null']", "apparmor='a'"])
def test_what_a_machine_cannot_have_is_refused_by_name(caller, field):
    said = caller(f'ringfence.run("true", backend="firecracker", {field})')
    assert said.startswith(f"{field.partition('=')[0]}: ")
