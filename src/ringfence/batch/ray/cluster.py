"""Joins an existing Ray cluster, and keeps one worker on each node as nodes come and go.

This runs in the caller, where the loop's lock guards all state. Ray starts a cluster of its own
when it is called unconnected, so every call to Ray goes through `connected`.
"""

import contextlib
import logging
import math
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypedDict
from urllib.parse import urlsplit

from ringfence import __version__, loop, notices, waiting
from ringfence.batch.ray.worker import Worker
from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.policy import Policy
from ringfence.policy.kinds import quote

CONNECT_TIME = 5.0
POLL_INTERVAL = 0.5  # seconds between looks at the cluster
# The next two are counted in polls, so time for which the caller was suspended doesn't count.
SILENCE_TIME = 120.0  # until a silent worker is given up
GRACE_TIME = 30.0  # to wait for a node when there is none
STOP_TIME = 5.0
STARTS = 3  # failed starts in a row after which a node is passed over

_connecting = threading.Lock()


def check_cluster() -> None:
    """Raise if there is plainly no cluster to join."""
    if not find_spec("ray"):
        raise Unavailable(f"engine: Ray is not installed; run: {install_command('ray')}")
    if not _is_connected() and _address() in ("", "local"):
        raise Unavailable(
            "engine: there is no Ray cluster, and ringfence starts none; set RAY_ADDRESS to the "
            'head\'s HOST:PORT (or "auto" on a node), or call ray.init() first'
        )


def connect() -> None:
    """Join the cluster for the rest of this process's life, since other batches may share it."""
    with _connecting:
        check_cluster()
        if _is_connected():
            return
        address = _address()
        try:
            if address != "auto":
                _probe(address)
            import ray

            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise Unavailable(
                f"engine: can't join the Ray cluster at {quote(address)} ({error}); "
                "check RAY_ADDRESS, and that the cluster is up"
            ) from error


def connected() -> ModuleType:
    """The `ray` module. Raises after `ray.shutdown()`, when a call would start a new cluster."""
    if not _is_connected():
        raise ConnectionError("Ray was shut down")
    return sys.modules["ray"]


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip()


def _probe(address: str) -> None:
    """Fail quickly if nothing listens at the address, which Ray would retry for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it is not HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), CONNECT_TIME).close()


class NodeRow(TypedDict):
    """The fields that are used of an item of `ray.nodes()`."""

    NodeID: str
    NodeManagerAddress: str
    Alive: bool
    Resources: dict[str, float]


class Lost(Exception):
    """The worker went away before it answered."""


class Node:
    """The caller's handle on one node's worker, from its start until it is lost."""

    def __init__(self, row: NodeRow) -> None:
        self.name = f"{row['NodeManagerAddress']} ({row['NodeID'][:8]})"
        self.cpus = math.ceil(row["Resources"]["CPU"])
        self.jobs = 0
        self.is_ready = False
        self.silence = 0.0
        self.problem = ""
        self._id = row["NodeID"]
        self._actor: Any = None
        self._has_answered = False
        self._condition = waiting.Condition()

    def create(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The actor reserves no CPU, or a batch started by a Ray task would wait on it for ever.
        options = {"num_cpus": 0, "max_restarts": 0, "max_concurrency": 10_000}
        here = NodeAffinitySchedulingStrategy(self._id, soft=False)
        self._actor = connected().remote(**options, scheduling_strategy=here)(Worker).remote()

    async def call(self, method: str, *arguments: object) -> Any:
        future = await waiting.offload(partial(self._send, method, arguments))
        await self._condition.until(lambda: future.done() or self.problem)
        if future.done() and not (error := future.exception()):
            self.silence, self._has_answered = 0.0, True
            return future.result()
        if not self.problem:
            from ray.exceptions import RayTaskError

            if isinstance(error, RayTaskError):  # The worker lives, and this call failed.
                raise error.cause
            self.lose(f"its worker died ({_cause(error)})")
        raise Lost(f"node {self.name} was lost: {self.problem}")

    def lose(self, problem: str) -> None:
        with loop.lock:
            self.problem = self.problem or problem
            self._condition.notify_all()

    async def stop(self) -> None:
        """Ask the worker to end, and end it if it doesn't."""
        if self._actor is None:
            return
        if self._has_answered:
            with loop.lock:
                timer = loop.later(STOP_TIME, partial(self.lose, "it didn't stop"))
            with contextlib.suppress(Lost):
                await self.call("stop")
            timer.cancel()
        with contextlib.suppress(ConnectionError):
            await waiting.offload(lambda: connected().kill(self._actor))

    def _send(self, method: str, arguments: tuple[object, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            connected()
            future = getattr(self._actor, method).remote(*arguments).future()
        except ConnectionError as error:
            self.lose(str(error))
        future.add_done_callback(self._notify)
        return future

    def _notify(self, _: object) -> None:
        with loop.lock:
            self._condition.notify_all()


class Cluster:
    """Polls Ray for its nodes, supervises a worker on each, and assigns jobs to them."""

    def __init__(self, policy: Policy, workers: int | None) -> None:
        self.addresses: frozenset[str] = frozenset()
        self._policy, self._workers = policy, workers
        self._nodes: dict[str, Node] = {}
        self._refusals: dict[str, str] = {}  # why a node gets no work, by its id
        self._failed_starts: Counter[str] = Counter()
        self._tasks: list[waiting.Task[None]] = []
        self._failure = ""
        self._is_closed = False
        self._condition = waiting.Condition()

    async def open(self) -> None:
        """Return when the first node is ready. Other nodes take jobs as they become ready."""
        self._tasks.append(waiting.start(self._watch()))
        await self._condition.until(lambda: self._failure or self._ready())
        self.require_nodes()

    def require_nodes(self) -> None:
        if self._failure:
            raise Unavailable(self._failure)

    @property
    def width(self) -> int:
        with loop.lock:
            return self._workers or sum(node.cpus for node in self._ready()) or 1

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[Node]:
        """Reserve a slot for one job on the least loaded node, waiting until there is one."""
        taken: list[Node] = []

        def take() -> bool:
            cpus = sum(node.cpus for node in self._nodes.values() if not node.problem)
            per_cpu = self._workers / cpus if self._workers and cpus else 1
            if free := [node for node in self._ready() if node.jobs < node.cpus * per_cpu]:
                taken.append(min(free, key=lambda node: node.jobs / node.cpus))
                taken[0].jobs += 1
            return bool(taken)

        await self._condition.until(lambda: self._failure or take())
        if not taken:
            self.require_nodes()
        try:
            yield taken[0]
        finally:
            with loop.lock:
                taken[0].jobs -= 1
                self._condition.notify_all()

    def close(self) -> list[waiting.Task[None]]:
        with loop.lock:
            tasks, self._tasks, self._is_closed = self._tasks, [], True
            for task in tasks:
                task.cancel()
        return tasks

    def _ready(self) -> list[Node]:
        return [node for node in self._nodes.values() if node.is_ready and not node.problem]

    async def _watch(self) -> None:
        vacancy, has_worked = 0.0, False
        try:
            while vacancy < GRACE_TIME:
                rows: list[NodeRow] = await waiting.offload(lambda: connected().nodes())
                with loop.lock:
                    self._update({row["NodeID"]: row for row in rows if row["Alive"]})
                    has_worked = has_worked or bool(self._ready())
                    vacancy = 0.0 if self._nodes else vacancy + POLL_INTERVAL
                    if self._refusals and not (self._nodes or has_worked):
                        break
                await waiting.sleep(POLL_INTERVAL)
            reasons = list(self._refusals.values())[:5]
            failure = "\n".join(["no node of the Ray cluster can take jobs.", *reasons])
            if not reasons:
                failure = (
                    f"the Ray cluster has had no node with a CPU for {GRACE_TIME:g} s; add one"
                )
        except Exception as error:
            failure = f"the Ray cluster was lost ({_cause(error)}); connect, and run the rest again"
        with loop.lock:
            self._failure = f"engine: {failure}"
            for node in self._nodes.values():
                node.lose(failure)
            self._condition.notify_all()

    def _update(self, alive: dict[str, NodeRow]) -> None:
        self.addresses = frozenset(row["NodeManagerAddress"] for row in alive.values())
        for key, node in self._nodes.items():
            node.silence += POLL_INTERVAL
            if key not in alive:
                node.lose("it left the cluster")
            elif node.silence > SILENCE_TIME:
                node.lose(f"its worker didn't answer for {SILENCE_TIME:g} s")
        self._tasks = [task for task in self._tasks if not task.done]
        for key, row in alive.items():
            is_new = key not in self._nodes and key not in self._refusals
            if is_new and row["Resources"].get("CPU") and not self._is_closed:
                self._nodes[key] = Node(row)
                self._tasks.append(waiting.start(self._supervise(key, self._nodes[key])))
        self._condition.notify_all()

    async def _supervise(self, key: str, node: Node) -> None:
        """Start a worker, ping it until it is lost, and stop it. `_update` then starts another."""
        try:
            await waiting.offload(node.create, finish=True)
            if refusal := await self._refusal(node):
                return self._refuse(key, f"{node.name}: {refusal}")
            with loop.lock:
                node.is_ready = True
                del self._failed_starts[key]
                self._condition.notify_all()
            while True:
                await waiting.sleep(POLL_INTERVAL)
                await node.call("version")
        except Exception as error:
            node.lose(_cause(error))
            self._failed_starts[key] += not node.is_ready
            if self._failed_starts[key] >= STARTS:
                fix = f"check that ringfence {__version__} is installed there"
                self._refuse(key, f"{node.name}: {node.problem}; {fix}")
        finally:
            try:
                await node.stop()
            finally:
                with loop.lock:
                    del self._nodes[key]

    async def _refusal(self, node: Node) -> str:
        if (version := await node.call("version")) != __version__:
            return f"it has ringfence {version}; install {__version__} there, as the caller has"
        return str(await node.call("refusal", self._policy))

    def _refuse(self, key: str, reason: str) -> None:
        with loop.lock:
            self._refusals[key] = reason
        notices.announce(f"passing over the Ray node {reason}")


def _cause(error: BaseException | None) -> str:
    """The last line of one of Ray's long messages, which names the cause."""
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
