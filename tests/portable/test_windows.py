"""On Windows, or with what Windows lacks hidden: the package loads, and says what can be used."""

import subprocess
import sys

import pytest

from ringfence.cli.entry import COMMANDS

PRETENCE = """
import sys
if sys.platform != "win32":
    # These choose their own ways for each system, so they load first.
    import asyncio, click, concurrent.futures.thread, logging, os, pydantic, random, select, signal, socket, subprocess, sysconfig, time
    sysconfig.get_config_vars()
    sys.modules.update(dict.fromkeys("fcntl grp pty pwd resource termios tty".split()))
    for module, names in {
        os: "register_at_fork fork geteuid getuid getegid killpg sysconf uname O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH",
        socket: "AF_UNIX CMSG_SPACE", signal: "SIGKILL SIGHUP SIGPIPE SIGWINCH", select: "poll", time: "clock_gettime",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.platform = "win32"
"""
LIBRARY = """
from ringfence import *
from ringfence import aio

assert Policy.preset("strict").replace(memory="1GiB").memory == 1 << 30
gate = Gate()

@gate.tool()
def double(n: int) -> int:
    return 2 * n

assert gate.call(gate.grant(["double"], expires=60).token, "double", {"n": 2}) == 4
for call in (run, run_code, run_many, Sandbox, aio.run, aio.run_code, aio.run_many, aio.AsyncSandbox, aio.AsyncSandbox.open):
    with pytest.raises(Unavailable, match=r"^backend: .*WSL 2"):
        call("true")
"""


def on_windows(code, *arguments):
    argv = [sys.executable, "-c", code, *arguments]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60)


def command_line(*arguments):
    return on_windows(PRETENCE + "from ringfence.cli import main; main()", *arguments)


def test_the_library_loads_and_names_what_can_be_used():
    done = on_windows("import pytest\n" + PRETENCE + LIBRARY)
    assert done.returncode == 0, done.stderr


def test_help_works():
    listing = command_line("--help").stdout
    assert all(name in listing for name in COMMANDS)
    assert "WSL 2" in command_line("run", "--help").stdout


@pytest.mark.parametrize("words", ["run --memory 1GiB -- true", "doctor"])
def test_a_command_names_what_can_be_used(words):
    done = command_line(*words.split())
    assert done.returncode == 125 and "WSL 2" in done.stderr
