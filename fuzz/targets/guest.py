"""The public calls, against a guest that answers with the input's frames and then hangs up.

Each ends with an answer within its limits, or with an error that the manual names. Nothing is
written but the file that was asked for, and no exception escapes on the host's own thread.
"""

import contextlib
import json
import os
import sys
import tempfile
from unittest import mock

import ringfence
from fuzz import shapes
from fuzz.standin import Guest, ending, standing_in
from fuzz.targets.records import TREE
from ringfence import Result, RingfenceError, Sandbox
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.workspace.record_check import is_relative

OUTPUT = 64
SHELL = b"%d" % int.from_bytes(bytes(7))  # a shell's request number, with `os.urandom` fixed


def _shell(box: Sandbox, folder: str) -> Result:
    with mock.patch("os.urandom", bytes):
        return box.shell("x")


def _spawn(box: Sandbox, folder: str) -> Result:
    process = box.spawn("x", output=OUTPUT)
    list(process.output())
    return process.wait()


CALLS = {
    "run": lambda box, _: box.run("x", stdin="in", on_output=lambda *_: None),
    "shell": _shell,
    "cell": lambda box, _: box.run_cell("x"),
    "spawn": _spawn,
    "read": lambda box, _: box.files.read("a"),
    "write": lambda box, _: box.files.write("a", "b"),
    "list": lambda box, _: box.files.list(),
    "stat": lambda box, _: box.files.stat("a"),
    "move": lambda box, _: box.files.move("a", "b"),
    "download": lambda box, folder: box.files.download("a", f"{folder}/out"),
    "snapshot": lambda box, folder: box.snapshot(f"{folder}/out"),
    "collect": None,
    "javascript": lambda box, _: box.run_code("x", language="javascript"),
}


def seeds() -> list[bytes]:
    done, failed = (wire.EXIT, 1, ending()), (wire.EXIT, 1, ending(256))
    talk = [(wire.STARTED, 1, bytes(4)), (wire.STDOUT, 1, b"out"), (wire.STDERR, 1, b"fork")]
    talk += [(wire.CREDIT, 1, bytes(4)), (wire.NOTE, 0, b"x"), (wire.REPORT, 0, b"x")]
    shown = {"image/png": "AAAA", "text/plain": "a", "application/json": {"a": [1.5, "b"]}}
    cell = {"value": "1", "error": ["E", "m", "t"], "displays": [shown], "cut": 0, "dropped": 0}
    file = records.Record(records.FILE, "a", size=2).pack() + b"hi"
    note = json.dumps(['Requires read access to "/a", run again with the --', "/w"]).encode()
    scripts = {
        "run": [*talk, (wire.MEASURED, 1, ending()), (wire.INPUT_CLOSED, 1, b""), failed],
        "shell": [*talk, (wire.SIDE, 1, b"\n%s 3 e\n" % SHELL)],
        "cell": [*talk, (wire.SIDE, 1, b"1 1 %s\n" % json.dumps(cell).encode())],
        "spawn": [*talk, done],
        "read": [(wire.STDOUT, 1, b"text"), done],
        "write": [(wire.STDERR, 1, b"28\0No room\0a"), failed],
        "list": [(wire.STDOUT, 1, b"a\0b\0"), done],
        "stat": [(wire.STDOUT, 1, records.STAT.pack(False, 0o100644, 1, 2.0)), done],
        "move": [(wire.STDERR, 1, b"18\0\0a"), failed, (wire.EXIT, 2, ending())],
        "download": [(wire.STDOUT, 1, TREE), done],
        "snapshot": [(wire.STDOUT, 1, TREE), done],
        "collect": [done, (wire.STDOUT, 2, file), (wire.EXIT, 2, ending())],
        "javascript": [(wire.SIDE, 1, b"! %s\n" % note), *talk, failed],
    }
    ready = (wire.READY, 0, b"")
    return [bytes([n]) + shapes.join(ready, *scripts[name]) for n, name in enumerate(CALLS)]


def check(data: bytes) -> None:
    escaped = []
    with (
        mock.patch.object(sys, "excepthook", lambda _, error, __: escaped.append(error)),
        tempfile.TemporaryDirectory() as folder,
    ):
        os.mkdir(inner := f"{folder}/inner")
        with contextlib.suppress(RingfenceError, OSError):
            if isinstance(answer := call(data, inner), Result):
                _check_result(answer)
        assert os.listdir(folder) == ["inner"] and set(os.listdir(inner)) <= {"out"}
    if escaped:
        raise escaped[0]


def call(data: bytes, folder: str) -> object:
    name = list(CALLS)[sum(data[:1]) % len(CALLS)]

    def behave(guest: Guest) -> None:
        due = 0  # the job that the host is about to start, unless it hangs up
        guest.channel.settimeout(0.5)  # It may yet be waiting for us, and rightly.
        for kind, number, payload in shapes.steps(data[1:]):
            if number == due > 0:
                guest.expect(wire.START)
                due = 0
            guest.send(kind, number, payload)
            if (kind, number) == (wire.READY, 0):
                due = 1
            elif (kind, number) == (wire.EXIT, 1):
                due = 2

    with standing_in(behave) as policy:
        policy = policy.replace(output=OUTPUT, redact=True)
        if name == "collect":
            return ringfence.run("x", policy, collect=["*"], disk="1MiB")
        with Sandbox(policy) as box:
            return CALLS[name](box, folder)


def _check_result(result: Result) -> None:
    assert len(result.stdout_bytes) + len(result.stderr_bytes) <= OUTPUT
    assert (result.exit_code is None) != (result.signal is None)
    assert all(map(is_relative, result.files))
    assert result.message.isprintable()
    json.dumps(result.to_dict() | {"files": {}}, ensure_ascii=False, allow_nan=False).encode()
