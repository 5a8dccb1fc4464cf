"""What the soak runs. Each kind checks its own answer, and each hostile one bounds itself."""

import asyncio
import contextlib
import hashlib
import os
import random
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ringfence
from ringfence import Result, Sandbox, aio

NAME = "soak.example.com"
FORKS = "import os, time\nfor _ in range(40):\n    if not os.fork(): time.sleep(25); os._exit(0)"


class WrongAnswer(Exception):
    pass


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongAnswer(f"got {got!r:.400}, wanted {wanted!r:.200}")


def expect_output(result: Result, stdout: str) -> None:
    expect((result.reason, result.exit_code, result.stderr), ("exited", 0, ""))
    expect(result.stdout, stdout)


class Case:
    """One run's chance, and a word that no other run has, which tells its answer from theirs."""

    def __init__(self, seed: str, port: int, folder: str) -> None:
        self.random = random.Random(seed)
        self.word = self.random.randbytes(8).hex()
        self.port, self.folder = port, folder
        self.network: dict[str, Any] = {
            "allow_hosts": [f"{NAME}:{port}"],
            "pin_hosts": {NAME: "127.0.0.1"},
        }

    def data(self) -> bytes:
        return self.random.randbytes(int(2 ** self.random.uniform(0, 19)))


KINDS: dict[Callable[[Case], None], int] = {}


def share(weight: int) -> Callable[[Callable[[Case], None]], None]:
    """How many runs in a thousand are of this kind."""
    return lambda kind: KINDS.update({kind: weight})


@share(200)
def command(case: Case) -> None:
    expect_output(ringfence.run(["echo", case.word]), f"{case.word}\n")


@share(200)
def code(case: Case) -> None:
    a, b = case.random.getrandbits(64), case.random.getrandbits(64)
    expect_output(ringfence.run_code(f"print({a} * {b})"), f"{a * b}\n")


@share(70)
def failure(case: Case) -> None:
    status = case.random.randrange(1, 256)
    result = ringfence.run(f"echo $WORD >&2; exit {status}", env={"WORD": case.word})
    expect((result.reason, result.exit_code, result.stderr), ("exited", status, f"{case.word}\n"))


@share(90)
def standard_input(case: Case) -> None:
    data = case.data()
    expect(ringfence.run(["cat"], stdin=data).check().stdout_bytes, data)


@share(60)
def files(case: Case) -> None:
    data = case.data()
    result = ringfence.run(["sha256sum", "in/a"], files={"in/a": data})
    expect_output(result, f"{hashlib.sha256(data).hexdigest()}  in/a\n")


@share(60)
def collect(case: Case) -> None:
    data = case.data()
    result = ringfence.run(["tee", f"{case.word}.out"], stdin=data, collect=["*.out"])
    expect(result.check().files, {f"{case.word}.out": data})


@share(60)
def freshness(case: Case) -> None:
    places = "x $TMPDIR/x ~/x /dev/shm/x"
    expect_output(ringfence.run(f"for p in {places}; do [ -e $p ] && echo $p; : > $p; done"), "")


@share(40)
def awaited(case: Case) -> None:
    expect_output(asyncio.run(aio.run(["echo", case.word])), f"{case.word}\n")


@share(10)
def batch(case: Case) -> None:
    jobs = [{"id": f"{case.word}{n}", "code": f"print('{case.word}{n}')"} for n in range(4)]
    answers = [(result.id, result.stdout) for result in ringfence.run_many(jobs, workers=2)]
    expect(answers, [(job["id"], f"{job['id']}\n") for job in jobs])


@share(20)
def lasting(case: Case) -> None:
    with Sandbox() as box:
        box.files.write("a", case.word)
        expect_output(box.shell("A=$(cat a)"), "")
        expect(box.run_cell("x = open('a').read(); x").value, repr(case.word))
        expect_output(box.shell("echo $A"), f"{case.word}\n")
        box.spawn(["sleep", "25"])


@share(10)
def overlay(case: Case) -> None:
    with tempfile.TemporaryDirectory(dir=case.folder) as project:
        Path(project, "old").write_text(case.word)
        with Sandbox(workspace=project) as box:
            expect_output(box.run(["mv", "old", "new"]), "")
            changes = sorted((change.path, change.kind) for change in box.changes())
            expect(changes, [("new", "added"), ("old", "deleted")])
            if commits := case.random.random() < 0.5:
                box.commit()
        kept = {path.name: path.read_text() for path in Path(project).iterdir()}
        expect(kept, {"new" if commits else "old": case.word})


@share(30)
def network(case: Case) -> None:
    line = f"exec 3<>/dev/tcp/{NAME}/{case.port}; echo {case.word} >&3; cat <&3"
    expect_output(ringfence.run(line, **case.network), f"{case.word.upper()}\n")


@share(10)
def refused_port(case: Case) -> None:
    with socket.create_server(("127.0.0.1", 0)) as closed:
        line = f"exec 3<>/dev/tcp/{NAME}/{closed.getsockname()[1]} && echo {case.word} >&3"
        expect(ringfence.run(line, **case.network).reason in ("exited", "signaled"), True)
        closed.setblocking(False)
        with contextlib.suppress(BlockingIOError), closed.accept()[0]:
            raise WrongAnswer("a port that the policy doesn't name was reached")


@share(20)
def canary(case: Case) -> None:
    with tempfile.NamedTemporaryFile("r", dir=case.folder) as file:
        os.chmod(file.name, 0o666)
        expect_output(ringfence.run(f"(echo x >> {file.name}) 2>/dev/null; echo $?"), "1\n")
        expect(file.read(), "")


@share(10)
def forks(case: Case) -> None:
    expect(ringfence.run_code(FORKS, processes=8).reason, "processes")


@share(10)
def memory(case: Case) -> None:
    hog = "import time; x = b'x' * (64 << 20); time.sleep(25)"
    expect(ringfence.run_code(hog, memory="24MiB", disk="4MiB").reason, "memory")


@share(20)
def output(case: Case) -> None:
    most = case.random.randrange(1, 1 << 20)
    result = ringfence.run(["head", "-c", "64M", "/dev/zero"], output=most)
    expect((result.reason, result.stdout_bytes), ("output", bytes(most)))


@share(10)
def disk(case: Case) -> None:
    result = ringfence.run("head -c 16M /dev/zero > a", memory="24MiB", disk="4MiB")
    expect(result.reason, "disk")


@share(20)
def timeout(case: Case) -> None:
    line = "trap '' TERM INT HUP; setsid sleep 25 & sleep 25"
    expect(ringfence.run(line, timeout=case.random.uniform(0.001, 0.03)).reason, "timeout")


@share(5)
def spin(case: Case) -> None:
    program = "import time\nwhile time.process_time() < 20: pass"
    expect(ringfence.run_code(program, cpu_time=0.03).reason, "cpu")


@share(25)
def orphans(case: Case) -> None:
    line = f"(setsid sleep 25 &); (sleep 25 &); echo {case.word}"
    expect_output(ringfence.run(line), f"{case.word}\n")


@share(10)
def crash(case: Case) -> None:
    number = case.random.choice([signal.SIGSEGV, signal.SIGKILL, signal.SIGABRT, signal.SIGTERM])
    result = ringfence.run_code(f"import os; os.kill(os.getpid(), {number:d})")
    expect((result.reason, result.signal), ("signaled", number))


@share(10)
def cancelled(case: Case) -> None:
    async def give_up() -> None:
        with contextlib.suppress(TimeoutError):
            result = await asyncio.wait_for(aio.run(["sleep", "25"]), case.random.uniform(0, 0.02))
            raise WrongAnswer(f"it ended by itself: {result.message}")

    asyncio.run(give_up())


@contextlib.contextmanager
def listener() -> Iterator[int]:
    """A port on loopback that answers each line in capitals."""

    def serve() -> None:
        with contextlib.suppress(OSError):
            while True:
                peer = server.accept()[0]
                with contextlib.suppress(OSError), peer, peer.makefile("rb") as lines:
                    peer.sendall(lines.readline().upper())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]
