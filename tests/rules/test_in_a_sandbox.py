"""The rules on real runs: refused early, enforced on exec, and never the only thing in the way."""

import socket

import pytest

import ringfence
from ringfence import Denied, Sandbox

CALLS = {
    "line": lambda box: box.run("echo >ran; touch made"),
    "argv": lambda box: box.run(["bash", "-c", "echo >ran; touch made"]),
    "code": lambda box: box.run_code("echo >ran; touch made", language="bash"),
    "shell": lambda box: box.shell("echo >ran; touch made"),
    "spawn": lambda box: box.spawn("echo >ran; touch made").wait(),
}
START = "import subprocess; subprocess.run([{!r}, '/'], check=True)"


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_nothing_of_a_refused_command_runs(call):
    with Sandbox(allow_commands=["bash", "touch"]) as box:
        assert call(box).ok
        assert box.files.read("ran") == b"\n"
    for rule in ({"allow_commands": ["bash"]}, {"deny_patterns": ["^touch"]}):
        with Sandbox(**rule) as box:
            with pytest.raises(Denied, match=f"touch.*{next(iter(rule))}"):
                call(box)
            assert not box.files.list()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_approved_command_runs_once(call):
    asked = []

    def approve(request):
        asked.append(request)
        return len(asked) == 1

    with Sandbox(allow_commands=["bash"], approve=approve) as box:
        assert call(box).ok
        assert box.files.read("made") == b""
        with pytest.raises(Denied):
            call(box)
    assert [(r.kind, "echo >ran; touch made" in r.target) for r in asked] == [("command", True)] * 2


def test_an_approved_shell_line_gets_the_shell_s_folder_and_exports():
    with Sandbox(allow_commands=["mkdir"], approve=lambda request: True) as box:
        box.shell("mkdir sub && cd sub && export A=1").check()
        assert box.shell('basename "$PWD"; printenv A; export A=2').stdout.split() == ["sub", "1"]
        assert box.shell("echo $A").stdout.strip() == "1"


def test_a_shell_s_functions_can_be_called_later_in_that_shell_only():
    with Sandbox(allow_commands=[]) as box:
        box.shell("greet() { echo hello; }").check()
        assert box.shell("greet").stdout.strip() == "hello"
        with pytest.raises(Denied):
            box.run("greet")
        assert box.shell("exit").restarted
        with pytest.raises(Denied):
            box.shell("greet")


def test_the_kernel_refuses_a_program_that_the_rules_never_saw():
    with Sandbox(allow_commands=["ls", "bash"]) as box:
        if box.enforced["allow_commands"] != "landlock":
            pytest.skip("this kernel has no Landlock")
        assert box.run_code(START.format("ls")).ok
        assert "PermissionError" in box.run_code(START.format("stat")).stderr
        assert box.run_cell(START.format("stat")).error.name == "PermissionError"
        box.files.write("script", "ls / && stat /")
        for result in (box.run("bash script"), box.shell("bash script")):
            assert result.exit_code == 126
            assert "usr" in result.stdout


def test_imports_are_refused_before_and_while_code_runs():
    hidden = "import json; __import__('o' + 's')"
    assert ringfence.run_code(hidden, allow_imports=["json", "os"]).ok
    with Sandbox(allow_imports=["json"]) as box:
        for run in (box.run_code, box.run_cell):
            with pytest.raises(Denied, match=r"os \(line 2\).*allow_imports"):
                run("open('ran', 'w')\nimport os")
        assert not box.files.list()
        assert "not in allow_imports" in box.run_code(hidden).stderr
        assert "not in allow_imports" in box.run_cell(hidden).error.message
        assert box.run_cell("json.dumps(1)").value == "'1'"
        assert "ZeroDivisionError" in box.run_cell("1 / 0").error.traceback


def test_a_script_that_gets_past_the_rules_is_still_contained(tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
import json
load = json.codecs.sys.modules["_frozen_importlib"]._gcd_import
os, socket = load("os"), load("socket")
print(os.path.exists({str(canary)!r}), socket.socket().connect_ex({server.getsockname()}) == 0)
"""
        rules = {"allow_imports": ["json"], "allow_commands": []}
        given = ringfence.run_code(code, read=[tmp_path], host_network=True, **rules)
        assert given.check().stdout == "True True\n"
        assert ringfence.run_code(code, **rules).check().stdout == "False False\n"
