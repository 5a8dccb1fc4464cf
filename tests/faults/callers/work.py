"""Ordinary calls that check their own answers, and the checks that follow each fault."""

import contextlib
import faulthandler
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import leftovers

import ringfence
from ringfence import Sandbox, state
from ringfence.sandbox import pool

NAME = "faults.example.com"
HANG = 100  # seconds
NO_FAULT = contextlib.nullcontext()

chance = random.Random(os.environ.get("FAULT_SEED", "0"))


def rounds(usual):
    for number in range(usual * int(os.environ.get("FAULT_ROUNDS", 1))):
        faulthandler.dump_traceback_later(HANG, exit=True)
        yield number


def command(fault=NO_FAULT, **fields):
    with fault:
        result = ringfence.run(["cat"], stdin="a" * 100_000, **fields)
    assert (result.ok, result.stdout) == (True, "a" * 100_000), result.message


def code(fault=NO_FAULT, **fields):
    program = "open('b', 'w').write(open('a').read().upper())"
    with fault:
        result = ringfence.run_code(program, files={"a": "x"}, collect=["b"], **fields)
    assert (result.ok, result.files) == (True, {"b": b"X"}), (result.message, result.files)


def lasting(fault=NO_FAULT, **fields):
    with contextlib.ExitStack() as again, fault, again.enter_context(Sandbox(**fields)) as box:
        # It is closed twice, since Python lets Ctrl-C come as any `__exit__` starts.
        box.files.write("a", "x")
        for result in (box.shell("cat a"), box.run_cell("print(end='x')"), box.run(["cat", "a"])):
            assert (result.ok, result.stdout) == (True, "x"), (result.message, result.stdout)


def commit(fault=NO_FAULT, **fields):
    before, after = {"old": "x"}, {"a": "x", "b": "x"}
    with tempfile.TemporaryDirectory(dir=".") as project:
        Path(project, "old").write_text("x")
        with Sandbox(workspace=project, **fields) as box:
            try:
                with fault:
                    result = box.run("cp old a && mv old b")
                    assert result.ok, result.message
                    box.commit()
            except ringfence.SandboxError as error:
                if "nothing is lost" in str(
                    error
                ):  # It stopped halfway, and the next completes it.
                    box.commit()
                assert contents(project) in (before, after), contents(project)
                raise
            except KeyboardInterrupt:
                assert contents(project) in (before, after), contents(project)
                raise
        assert contents(project) == after


class Cut(Exception):
    """The program lost its connection."""


def network(fault=NO_FAULT, **fields):
    port = os.environ["LISTENER_PORT"]
    allowed = {"allow_hosts": [f"{NAME}:{port}"], "pin_hosts": {NAME: "127.0.0.1"}}
    line = f"exec 3<>/dev/tcp/{NAME}/{port} && echo a >&3 && cat <&3"
    with fault:
        result = ringfence.run(line, timeout=25, **allowed, **fields)
    assert result.reason != "timeout" and result.stdout in ("", "A\n"), result
    if not result.stdout:
        raise Cut(result.stderr)


ALL = (command, code, lasting, commit, network)


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def holdings():
    pool.drain()
    assert not pool.connections.live and not pool._in_use, "a sandbox was left open"
    found = leftovers.snapshot(os.getpid(), os.path.dirname(state.state_root()))
    targets = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
    return found, targets


def require_nothing_left(before):
    def extra():
        things, descriptors = holdings()
        if len(descriptors) > len(before[1]):
            things.add(f"more descriptors: {Counter(descriptors) - Counter(before[1])}")
        return things - before[0]

    assert not (left := leftovers.eventually(extra, set())), left
