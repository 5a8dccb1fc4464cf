"""`ringfence serve` through E2B's SDK: its speed, 200 clients at once, and its memory.

    PYTHONPATH=tests python -m hosts.engine docker python -m benchmarks server

With no engine in DOCKER_HOST, the row against Docker is left out. BENCH_SANDBOXES shortens the
row for memory.
"""

import asyncio
import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import ringfence
from benchmarks.groups import docker
from benchmarks.peers import bare
from benchmarks.timing import MIB, Row, Skipped, Timing
from ringfence.sandbox import pool

CODE, ANSWER = "print(6 * 7)", "42\n"
CLIENTS, WORKERS = 200, 4
SANDBOXES = int(os.environ.get("BENCH_SANDBOXES", "10000"))
STAGES = 10


class Server(NamedTuple):
    pid: int
    options: dict[str, str]


def rows() -> Iterator[Row]:
    for name in ("uvicorn", "e2b_code_interpreter", "psutil"):
        if not find_spec(name):
            raise Skipped('run: pip install ".[bench]"')
    with _serving() as server:
        if client := docker.clients().get("docker"):
            yield from _against_docker(server, client)
        else:
            print("docker run is left out: DOCKER_HOST names no socket", file=sys.stderr)
        yield asyncio.run(_memory(server))
        yield asyncio.run(_crowd(server))


@contextlib.contextmanager
def _serving() -> Iterator[Server]:
    key = f"e2b_{secrets.token_hex(20)}"
    with tempfile.TemporaryDirectory() as state, open(f"{state}/log", "a+") as log:
        env = os.environ | {"RINGFENCE_API_KEY": key, "XDG_STATE_HOME": state}
        argv = [sys.executable, "-m", "ringfence", "serve", "--port=0"]
        with subprocess.Popen(argv, env=env, stderr=log) as process:
            try:
                while not (found := re.search(r"listening on (\S+)\s", _text(log))):
                    if process.poll() is not None:
                        raise Skipped(_text(log))
                    time.sleep(0.05)
                urls = dict.fromkeys(("api_url", "sandbox_url"), found[1])
                yield Server(process.pid, {"api_key": key, **urls})
            finally:
                process.terminate()
                sys.stderr.write(_text(log).partition("\n")[2])


def _text(log) -> str:
    log.seek(0)
    return log.read()


def _against_docker(server: Server, client: list[str]) -> Iterator[Row]:
    from e2b_code_interpreter import Sandbox

    def cell() -> None:
        with Sandbox.create(**server.options) as box:
            _expect("".join(box.run_code(CODE).logs.stdout), ANSWER)

    def command() -> None:
        with Sandbox.create(**server.options) as box:
            _expect(box.commands.run(f"/usr/bin/python3 -c '{CODE}'").stdout, ANSWER)

    ringfence.run(["true"], backend="docker").check()  # That makes the image.
    pool.drain()
    start = [*client, "run", "--rm", *docker.run_options("docker"), "python3", "-c", CODE]
    theirs = docker.rested("docker run --rm", partial(bare, start))
    for title, call, target in (("run_code", cell, 0.2), ("commands.run", command, None)):
        call()
        yield Row(f"create, {title}, kill", [docker.rested("ringfence", call), theirs], target)


async def _visit(server: Server, together: asyncio.Barrier | None = None) -> float:
    """A sandbox's life, in which every answer must be its own. Returns the seconds it took."""
    from e2b_code_interpreter import AsyncSandbox

    start, word = time.perf_counter(), secrets.token_hex(8)
    async with await AsyncSandbox.create(envs={"WORD": word}, **server.options) as box:
        await box.files.write("word", word)
        await box.run_code(f"word = {word!r}")
        if together:
            await together.wait()
        cell = await box.run_code("print(open('word').read()); word")
        command = await box.commands.run("echo $WORD")
        answers = "".join(cell.logs.stdout), cell.text, command.stdout
        _expect(answers, (f"{word}\n", repr(word), f"{word}\n"))
    return time.perf_counter() - start


async def _crowd(server: Server) -> Row:
    alone = [await _visit(server) for _ in range(CLIENTS // 10)]
    start, together = time.perf_counter(), asyncio.Barrier(CLIENTS)
    async with asyncio.TaskGroup() as group:  # The first error or crossed answer ends the run.
        visits = [group.create_task(_visit(server, together)) for _ in range(CLIENTS)]
    each = (time.perf_counter() - start) / CLIENTS
    timings = [
        Timing("all alive together, none wrong", each, [visit.result() for visit in visits]),
        Timing("one at a time", statistics.fmean(alone), alone),
    ]
    return Row(f"{CLIENTS} clients, time per sandbox", timings, None)


async def _memory(server: Server) -> Row:
    async def work() -> None:
        for _ in range(max(1, SANDBOXES // STAGES // WORKERS)):
            await _visit(server)

    sizes = []
    for _ in range(STAGES):
        await asyncio.gather(*(work() for _ in range(WORKERS)))
        await asyncio.sleep(1)  # The pool fills up again.
        sizes.append(_footprint(server.pid))
    timings = [
        Timing("at the end", sizes[-1], sizes),
        Timing("after the first tenth", sizes[0], sizes[:1]),
    ]
    return Row(f"memory over {SANDBOXES:,} sandboxes", timings, 1.1, MIB)


def _footprint(pid: int) -> int:
    """Of the server, its helpers and its spare sandboxes, with shared pages counted once."""
    import psutil

    server = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in (server, *server.children(recursive=True)))


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"the answer was {found!r}, not {wanted!r}")
