"""On Windows, or with what Windows lacks hidden: wasm runs, and the rest says what can be used.

It needs no conftest, as those use Linux's calls.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from ringfence import state
from ringfence.cli.entry import COMMANDS

pytestmark = pytest.mark.timeout(1200)  # The first may have to build Python for wasm.

# Read before the tests get a state folder of their own.
USUAL_STATE = state.state_root()
only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows's own calls")

PRETENCE = """
import sys
if sys.platform != "win32":
    # These choose their own ways for each system, so they load first.
    import asyncio, click, concurrent.futures.thread, contextlib, logging, os, pydantic, random, select, shutil, signal, socket, subprocess, sysconfig, tempfile, time
    uid, _ = os.geteuid(), sysconfig.get_config_vars()
    sys.modules.update(dict.fromkeys("fcntl grp pty pwd resource termios tty".split()))
    for module, names in {
        os: "register_at_fork fork geteuid getuid getegid killpg set_blocking sysconf uname O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH",
        socket: "AF_UNIX CMSG_SPACE MSG_DONTWAIT", signal: "SIGHUP SIGPIPE SIGWINCH SIGXFSZ pthread_sigmask", select: "epoll poll", time: "clock_gettime clock_gettime_ns",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)

    def socketpair():
        with socket.create_server(("127.0.0.1", 0)) as door:
            return socket.create_connection(door.getsockname()), door.accept()[0]

    socket.socketpair, real, sys.platform = socketpair, sys.platform, "win32"
    from ringfence.platform import portable; from ringfence.platform import windows
    portable.user_id = lambda: uid  # There, every file is owned by 0.
    # Workers are this host's own processes, so only the caller's side is tried.
    windows.nameless_files, sys.platform = lambda pid: (), real
    from ringfence.platform import processes
    from ringfence.backends.wasm.runtime import build
    with contextlib.suppress(build.BuildError):
        build.key()
    sys.platform = "win32"
"""
LIBRARY = """
from ringfence import *
from ringfence import aio
import asyncio

assert Policy.preset("strict").replace(memory="1GiB").memory == 1 << 30
gate = Gate()

@gate.tool()
def double(n: int) -> int:
    return 2 * n

assert gate.call(gate.grant(["double"], expires=60).token, "double", {"n": 2}) == 4
for call in (
    lambda: run("true"), lambda: run_code("1"), lambda: run_many([]), Sandbox, lambda: aio.run_many([]),
    lambda: asyncio.run(aio.run("true")), lambda: asyncio.run(aio.run_code("1")), lambda: asyncio.run(aio.AsyncSandbox.open()),
    *(lambda name=name: run("true", backend=name) for name in ("native", "docker", "qemu", "none")),
    lambda: run("true", isolation="vm"),
):
    with pytest.raises(Unavailable, match=r'^backend: .*isolation="wasm".*WSL 2'):
        call()
"""
COMMAND = r"""(module
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 1) (data (i32.const 0) "\08\00\00\00\03\00\00\00hi\n")
  (func (export "_start")
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 20))) (call $exit (i32.const 3))))"""


@pytest.fixture
def on_windows(tmp_path):
    """Runs code in a project's folder, with a home and a state folder of its own."""
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    env = os.environ | dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path / "home"))
    if sys.platform == "win32":
        env["XDG_STATE_HOME"] = os.path.dirname(USUAL_STATE)
    else:  # Here an open file can be deleted, so a sweep would take other tests' folders.
        env["XDG_STATE_HOME"] = str(tmp_path.parent / "pretended")

    def run(code, *arguments, stdin=""):
        argv = [
            sys.executable,
            "-c",
            "import pytest" * ("pytest" in code) + PRETENCE + textwrap.dedent(code),
            *arguments,
        ]
        return subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=900,
            env=env,
            cwd=tmp_path / "project",
        )

    return run


@pytest.fixture
def passes(on_windows):
    def check(code):
        done = on_windows(code)
        assert done.returncode == 0 and not done.stderr, done.stderr

    return check


@pytest.fixture
def command_line(on_windows):
    return lambda *words, **options: on_windows(
        "from ringfence.cli import main; main()", *words, **options
    )


@pytest.fixture(scope="module")
def wasm(tmp_path_factory):
    """Python for wasm is built. Gives a WASI command that prints "hi" and exits with 3."""
    if not all(map(importlib.util.find_spec, ("wasmtime", "componentize_py"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs the wasm extra")
    import wasmtime

    from ringfence.backends.wasm.runtime import build

    entry = build.build(os.path.join(USUAL_STATE, "wasm"))
    if sys.platform != "win32":
        ours = tmp_path_factory.getbasetemp() / "pretended/ringfence"
        shutil.copytree(entry, ours / os.path.relpath(entry, USUAL_STATE))
    return bytes(wasmtime.wat2wasm(COMMAND))


def test_the_library_loads_and_names_what_can_be_used(passes):
    passes(LIBRARY)


def test_help_works(command_line):
    listing = command_line("--help").stdout
    assert all(name in listing for name in COMMANDS)
    assert "WSL 2" in command_line("run", "--help").stdout


@pytest.mark.parametrize("words", ["run --memory 1GiB -- true", "doctor"])
def test_a_command_names_what_can_be_used(command_line, words):
    done = command_line(*words.split())
    assert done.returncode == 125 and "WSL 2" in done.stderr and "wasm" in done.stderr


def test_the_loop_notices_sockets_that_come_and_go_while_it_waits(passes):
    passes("""
        import queue
        from ringfence.platform import portable; from ringfence.platform import windows
        from ringfence import loop

        heard = queue.SimpleQueue()
        windows._MOST_SOCKETS = 8
        pairs = [portable.socket_pair() for _ in range(30)]
        for ours, theirs in pairs:
            with loop.lock:
                loop.watch(ours.fileno(), lambda _, ours=ours: heard.put(ours.recv(1)))
            theirs.send(b"a")
            assert heard.get(timeout=10) == b"a"
        for (gone, _), (_, theirs) in zip(pairs, pairs[1:]):
            with loop.lock:
                loop.unwatch(gone.fileno())
                gone.close()
            theirs.send(b"b")
            assert heard.get(timeout=10) == b"b"
    """)


def test_every_call_works_on_wasm(wasm, passes):
    passes(f"""
        import asyncio, pathlib, pytest
        from ringfence import *
        from ringfence import aio

        wasm = Policy(isolation="wasm")
        done = run_code("open('b/c', 'w').write(input() + open('b/a').read()); print(42)", wasm, stdin="x", files={{pathlib.Path("b/a"): "y"}}, collect=["b/c*"])
        assert (done.stdout, done.files, done.backend) == ("42\\n", {{"b/c": b"xy"}}, "wasm"), done
        done = run(["tool.wasm"], wasm, files={{"tool.wasm": {wasm!r}}})
        assert (done.stdout, done.exit_code) == ("hi\\n", 3), done
        assert [each.stdout for each in run_many([{{"code": f"print({{n}})"}} for n in range(3)], wasm, workers=2)] == ["0\\n", "1\\n", "2\\n"]
        assert asyncio.run(aio.run_code("print(1)", wasm)).stdout == "1\\n"

        gate = Gate()

        @gate.tool()
        def double(n: int) -> int:
            return 2 * n

        with Sandbox(wasm, grant=gate.grant(["double"], expires=600)) as box:
            box.run_cell("from ringfence_tools import double; x = 21")
            assert box.run_cell("double(n=x)").value == "42"
            box.files.write("d/e.bin", data := bytes(range(256)) + b"\\r\\n")
            box.files.move("d/e.bin", "/tmp/f")
            assert (box.files.read("/tmp/f"), box.files.stat("/tmp/f").size, box.files.list()) == (data, 258, ["d"])
            box.files.remove("d")
            with pytest.raises(FileNotFoundError):
                box.files.list("d")
            for name, call in {{"commit": box.commit, "rollback": box.rollback, "snapshot": box.snapshot, "fork": box.fork, "download": lambda: box.files.download("/tmp/f", "f")}}.items():
                with pytest.raises(Unavailable, match=name + ".*not available on Windows; .+, or use WSL 2"):
                    call()
            assert box.run_cell("x").value == "21"
        for name, value in {{"audit": "log.jsonl", "hide": ["secret"], "open_files": 64}}.items():
            with pytest.raises(Unavailable, match=f"^{{name}}: .*Windows"):
                run_code("", wasm, **{{name: value}})
    """)


def test_limits_and_paths_hold_on_wasm(wasm, passes):
    passes("""
        import os, pathlib, pytest
        from ringfence import *

        wasm = Policy(isolation="wasm")
        for reason, code, limit in [
            ("timeout", "import time; time.sleep(30)", {"timeout": 0.2}),
            ("memory", "bytearray(512 << 20)", {"memory": "64MiB"}),
            ("output", "print('x' * 5000)", {"output": 1000}),
            ("disk", "import time\\nfor n in range(8): open(f'f{n}', 'wb').write(bytes(1 << 19))\\ntime.sleep(20)", {"disk": "1MiB"}),
        ]:
            assert (done := run_code(code, wasm, **limit)).reason == reason, done

        pathlib.Path("a").write_text("old")
        pathlib.Path("../canary").write_text("secret")
        change = "print(open('a').read()); open('a', 'w').write('new')"
        for mode, ok, after in [("read", False, "old"), ("overlay", True, "old"), ("write", True, "new")]:
            done = run_code(change, wasm, workspace=".", workspace_mode=mode)
            assert (done.stdout, done.ok, pathlib.Path("a").read_text()) == ("old\\n", ok, after), done
        with Sandbox(wasm, workspace=".", workspace_mode="write") as box:
            assert box.files.read("a") == b"new"
            for path in ("../canary", "..\\\\canary", os.path.abspath("../canary")):
                done = box.run_code(f"print(open({path!r}).read())")
                assert not done.stdout and ("PermissionError" in done.stderr or "FileNotFoundError" in done.stderr), done
                with pytest.raises(OSError):
                    box.files.read(path)

        os.mkdir(keys := os.path.expanduser("~/.ssh"))
        with pytest.raises(Unavailable, match="^read: .*stays hidden"):
            run_code("", wasm, read=["~"])
        assert run_code("", wasm, read=[keys]).ok
        os.mkdir(".vscode")
        with pytest.raises(Unavailable, match="the host may execute"):
            run_code("", wasm, workspace=".", workspace_mode="write")
    """)


def test_the_command_line_runs_wasm(wasm, command_line, tmp_path):
    (tmp_path / "project/a.py").write_text(
        "import sys; print(input().strip(), sys.argv[1]); sys.exit(3)"
    )
    done = command_line(*"run --isolation wasm -- python a.py *.py".split(), stdin="hi\n")
    assert (done.returncode, done.stdout) == (3, "hi *.py\n"), done.stderr
    done = command_line(*"run --isolation wasm --commit -- python a.py".split())
    assert done.returncode == 125 and "--commit: not available on Windows" in done.stderr


@only_on_windows
def test_what_is_peculiar_to_windows_stays_inside(wasm, passes):
    passes(r"""
        import os, pathlib, pytest
        from ringfence import *

        wasm = Policy(isolation="wasm")
        os.mkdir(os.path.expanduser("~/.SSH"))
        with pytest.raises(Unavailable, match="^read: .*stays hidden"):
            run_code("", wasm, read=[os.path.expanduser("~").upper()])
        with pytest.raises(Unavailable, match="^read: .*whole drive"):
            run_code("", wasm, read=[os.path.abspath("/")])
        with Sandbox(wasm, workspace=".", workspace_mode="write") as box:
            box.files.write("a", "x")
            for name in ("a:stream", "C:a", "nul", "a.", "a*"):
                with pytest.raises(OSError, match="Invalid argument"):
                    box.files.write(name, "y")
            # A program needn't wait for the end of its input.
            process = box.spawn(["python", "-c", "print(input(), flush=True); input()"])
            process.write("one\n")
            assert next(process.output()).startswith("one")
        assert os.listdir() == ["a"]
        assert run_code("while True: pass", wasm, cpu_time=0.3, timeout=30).reason == "cpu"
        assert "RecursionError" in run_code("def f(): f()\nf()", wasm).stderr
    """)


@only_on_windows
def test_a_junction_leads_nowhere(wasm, passes, tmp_path):
    import _winapi

    (tmp_path / "home/canary").write_text("secret")
    with contextlib.suppress(OSError):
        _winapi.CreateJunction(str(tmp_path / "home"), str(tmp_path / "project/out"))
    if not (tmp_path / "project/out/canary").exists():
        pytest.skip("this file system has no junctions")
    passes("""
        import pytest
        from ringfence import *

        for mode in ("read", "overlay"):
            with Sandbox(isolation="wasm", workspace=".", workspace_mode=mode) as box:
                done = box.run_code("print(open('out/canary').read())")
                assert not done.stdout and ("PermissionError" in done.stderr or "FileNotFoundError" in done.stderr), done
                with pytest.raises((PermissionError, FileNotFoundError)):
                    box.files.read("out/canary")
        with pytest.raises(PolicyError, match="is a link"):
            run_code("", isolation="wasm", workspace=".", read=["out"])
    """)
