"""The `docker` and `podman` back ends against the engine's own client.

    PYTHONPATH=tests python -m hosts.engine docker python -m benchmarks docker

Only an engine that DOCKER_HOST or CONTAINER_HOST names is used.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import ringfence
from benchmarks.peers import SYSTEM, bare
from benchmarks.timing import Row, Skipped, Timing, paced
from ringfence.backends import selection
from ringfence.sandbox import pool

VARIABLES = {"docker": "DOCKER_HOST", "podman": "CONTAINER_HOST"}
ROUNDS = 10
REFILL = 1.5  # seconds in which the pool makes the next container


def rows() -> Iterator[Row]:
    if not (found := clients()):
        raise Skipped("it needs Docker's client, and a socket in DOCKER_HOST or CONTAINER_HOST")
    for name, client in found.items():
        yield from _compare(name, client)


def clients() -> dict[str, list[str]]:
    """The client's command for each engine that is named and there."""
    named = {name: os.environ.get(variable, "") for name, variable in VARIABLES.items()}
    return {
        name: ["docker", "--host", host]
        for name, host in named.items()
        if os.path.exists(host[len("unix://") :]) and shutil.which("docker")
    }


def run_options(name: str) -> list[str]:
    """What gives the client the back end's own programs, in the same empty image."""
    [image] = selection.load(name).describe(ringfence.Policy(backend=name))["image"]
    options = [f"--volume={path}:{path}:ro" for path in SYSTEM if not os.path.islink(path)]
    options += [f"--cgroup-parent={os.environ.get('RINGFENCE_CGROUP_PARENT', '')}"]
    return [option for option in options if "/etc" not in option] + ["--network=none", image]


def _compare(name: str, client: list[str]) -> Iterator[Row]:
    policy = ringfence.Policy(backend=name)

    def ours() -> None:
        ringfence.run(["true"], policy).check()

    ours()
    options = run_options(name)
    theirs = rested("docker run --rm", partial(bare, [*client, "run", "--rm", *options, "true"]))
    yield Row(f"{name}: warm start", [rested("ringfence", ours), theirs], 0.1)
    pool.drain()
    with mock.patch.dict(os.environ, RINGFENCE_POOL_SIZE="0"):
        yield Row(f"{name}: cold start", [rested("ringfence", ours), theirs], 1.3)
        start = [*client, "run", "--rm", "--detach", *options, "sleep", "120"]
        other = subprocess.run(start, capture_output=True, text=True, check=True).stdout.strip()
        try:
            with ringfence.Sandbox(policy) as box:
                contenders = {
                    "ringfence": lambda: box.run(["true"]).check(),
                    "docker exec": partial(bare, [*client, "exec", other, "true"]),
                }
                yield Row(f"{name}: a call in a live sandbox", paced(contenders, rounds=30), 0.1)
        finally:
            bare([*client, "kill", other])


def rested(name: str, call: Callable[[], object]) -> Timing:
    """Each call waits until the engine has finished with the last."""
    samples = []
    for _ in range(ROUNDS):
        time.sleep(REFILL)
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return Timing(name, sorted(samples)[ROUNDS // 2], samples)
