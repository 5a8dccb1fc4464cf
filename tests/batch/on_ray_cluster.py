"""Run by `test_ray.py`, in namespaces of its own. These share one cluster."""

import asyncio
import gzip
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from leftovers import count, descendants, eventually, is_running

import ringfence
from ringfence import Sandbox, Unavailable, aio, run_many
from ringfence.batch.ray import cluster as scheduling

CHECKOUT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("HUMANEVAL", CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"))
SLEEP = {"command": ["sleep", "30"]}


@pytest.fixture(scope="module")
def cluster():
    assert [name for _, name in socket.if_nameindex() if name[:2] in ("en", "et", "wl")] == []
    assert os.getppid() == 1, "run test_ray.py, which keeps Ray off the network"
    import ray
    from ray.cluster_utils import Cluster

    # Each process of Ray's takes seconds to start, so it gets none that it can do without.
    settings = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 300,
        "enable_metrics_collection": False,
        "enable_worker_prestart": False,
        "prestart_worker_first_driver": False,
    }
    made = Cluster()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ON_THE_NODE", "the node's")
        join(made, include_dashboard=False, no_monitor=True, _system_config=settings)
    made.connect()
    yield made
    ray.shutdown()
    made.shutdown()
    # The next start sweeps up the cgroups of the workers that were killed.
    subprocess.run([sys.executable, "-c", "import ringfence; ringfence.run('true')"], check=True)


@pytest.fixture
def node(cluster):
    return cluster.head_node


@pytest.fixture(autouse=True)
def no_worker_is_left(cluster):
    yield
    assert eventually(lambda: (workers(1), count("sleep", 1)) == ([], 0), seconds=25)


def join(cluster, **options):
    return cluster.add_node(
        node_ip_address="127.0.0.1", num_cpus=2, include_log_monitor=False, **options
    )


def raylet(node):
    return node.all_processes["raylet"][0].process.pid


def workers(beneath):
    found = []
    for pid in descendants(beneath):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::Worker"):
                found.append(pid)
    return found


def sleeping(node):
    return eventually(lambda: count("sleep", raylet(node)) > 0, seconds=60)


def records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_a_job_means_on_a_node_what_it_means_here(tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "the caller's")
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/tool").write_text("#!/bin/sh\necho tool")
    (tmp_path / "tree/tool").chmod(0o755)
    (tmp_path / "tree/link").symlink_to("tool")
    with Sandbox() as box:
        box.files.write("saved", "from the snapshot")
        box.snapshot(tmp_path / "saved.tar.gz")
    monkeypatch.chdir(tmp_path)  # The node's folder is another, so relative paths must travel.
    jobs = [
        {"id": threading.Lock(), "command": "cat a - >b", "stdin": "2", "files": {"a": "1"}, "collect": "b"},
        {"command": "t/link; readlink t/link", "files": {"t": Path("tree")}},
        {"command": "cat saved", "snapshot": "saved.tar.gz"},
        {"command": 'echo "$OURS|$ON_THE_NODE"', "policy": {"pass_env": ["OURS", "ON_THE_NODE"]}},
        {"code": "open(b'\\xff', 'w'); print('\\x1b'); exit(3)", "collect": "*"},
        {"command": "sleep 20", "policy": {"timeout": 0.1}},
        {"command": "rm x", "policy": {"deny_patterns": "^rm"}},
        {"code": "1", "language": "cobol"},
        {"code": "1", "files": {"a": Path("absent")}},
        "no job",
    ]  # fmt: skip

    def seen(engine):
        log = tmp_path / f"{engine}.jsonl"
        results = [
            result.to_dict() | {"usage": None, "enforced": set(result.enforced)}
            for result in run_many(jobs, engine=engine, workers=1, audit=log)
        ]
        varying = ("time", "sandbox", "usage", "previous", "number", "hash", "policy", "start")
        starts = {record["number"] for record in records(log) if record["kind"] == "start"}
        assert starts == {record["start"] for record in records(log) if record["kind"] == "run"}
        # A job's start is recorded as it is sent, so one that its node refuses ends as invalid.
        kept = [r for r in records(log) if r["kind"] not in ("limit.warning", "start")]
        kept = [record for record in kept if record.get("reason") != "invalid"]
        return results, [{k: v for k, v in r.items() if k not in varying} for r in kept]

    results, log = seen("ray")
    expected = ["", "tool\ntool\n", "from the snapshot", "the caller's|\n"]
    assert [result["stdout"] for result in results[:4]] == expected
    assert [record["kind"] for record in log] == ["run"] * 6 + ["denial"]
    here, log_here = seen("local")
    assert results == here
    log[-1].pop("backend"), log_here[-1].pop("backend")
    assert log == log_here


def test_no_sandbox_reaches_rays_ports(cluster):
    port = int(cluster.address.rpartition(":")[2])
    code = f"import socket; socket.create_connection(('localhost', {port}), 5).close()"
    opening = [{"allow_hosts": f"localhost:{port}"}, {"host_network": True}, {"backend": "none"}]
    for fields in opening:
        ringfence.run_code(code, **fields).check()
    jobs = [{"code": code, "policy": fields} for fields in ({}, {"allow_hosts": "*"}, *opening)]
    plain, wide, *refused = run_many(jobs, engine="ray")
    for result in plain, wide:
        assert (result.reason, result.exit_code) == ("exited", 1)
        assert "ConnectionRefusedError" in result.stderr
    for result, field in zip(refused, ("allow_hosts", "host_network", "backend"), strict=True):
        assert result.message.startswith(f"{field}: ") and "Ray's own ports" in result.message


def test_a_batch_that_no_node_can_enforce_raises():
    with pytest.raises(Unavailable, match=r"(?s)no node .*127.0.0.1.*backend: basic would leave"):
        next(run_many([{"code": "pass"}], engine="ray", backend="basic"))


def test_work_is_bounded_and_closing_ends_it(node, monkeypatch):
    monkeypatch.setattr("ringfence.batch.WINDOW", window := 4)
    taken = itertools.count()

    def jobs():
        for number in taken:
            yield SLEEP if number == 1 else {"id": number, "code": "pass"}

    async def main():
        results = aio.run_many(jobs(), engine="ray")
        assert (await anext(results)).id == 0
        stuck = asyncio.create_task(anext(results))
        while repr(taken) != f"count({1 + 2 * window})":
            await asyncio.sleep(0.05)
        await asyncio.sleep(2 * scheduling.POLL_INTERVAL)
        assert next(taken) == 1 + 2 * window and sleeping(node)
        stuck.cancel()
        await asyncio.wait([stuck])
        assert count("sleep", 1) == 0

    asyncio.run(main())


def test_workers_that_keep_dying_cost_one_job_and_the_last_ends_the_batch(node, monkeypatch):
    monkeypatch.setattr("ringfence.batch.ray.ATTEMPTS", 2)
    monkeypatch.setattr(scheduling, "GRACE_TIME", 0.5)

    def kill(times):
        for _ in range(times):
            assert sleeping(node)
            [worker] = workers(raylet(node))
            family = descendants(worker)
            os.kill(worker, signal.SIGKILL)
            assert eventually(lambda: not any(map(is_running, family)))  # noqa: B023

    killer = threading.Thread(target=kill, args=[2])
    killer.start()
    with closing(
        run_many([SLEEP, {"code": "print(1)"}, SLEEP], engine="ray", workers=1)
    ) as results:
        lost = next(results)
        killer.join()
        assert lost.reason == "error" and "lost 2 times" in lost.message
        assert next(results).stdout == "1\n"
        monkeypatch.setattr(scheduling, "__version__", "0.0.1")  # The next worker is turned away.
        kill(1)
        with pytest.raises(Unavailable, match=r"(?s)no node .*it has ringfence .*install 0\.0\.1"):
            next(results)


def test_the_command_joins_by_address_and_its_death_ends_everything(cluster, node, tmp_path):
    jobs, output = tmp_path / "jobs.jsonl", tmp_path / "results.jsonl"
    jobs.write_text("\n".join(map(json.dumps, [{"code": "print(42)"}, SLEEP])))
    argv = [sys.executable, "-m", "ringfence", "batch", jobs, "-o", output, "--engine", "ray"]
    with subprocess.Popen(argv, env=os.environ | {"RAY_ADDRESS": cluster.address}) as caller:
        try:
            assert sleeping(node)
            assert eventually(lambda: output.read_text().endswith("\n"), seconds=25)
        finally:
            caller.kill()
    assert [record["stdout"] for record in records(output)] == ["42\n"]


def test_a_dead_address_is_named_at_once(tmp_path):
    argv = [sys.executable, "-m", "ringfence", "batch", "-", "-o", tmp_path / "out", "--engine=ray"]
    env = os.environ | {"RAY_ADDRESS": "127.0.0.1:9"}
    done = subprocess.run(argv, env=env, input="{}", capture_output=True, text=True, timeout=30)
    assert done.returncode == 125 and 'join the Ray cluster at "127.0.0.1:9"' in done.stderr
    assert records(tmp_path / "out") == []


@pytest.mark.timing  # The node must be killed within the second that one of its jobs sleeps.
@pytest.mark.skipif(not DATA.exists(), reason="set HUMANEVAL to the path of HumanEval.jsonl.gz")
def test_humaneval_on_two_nodes_with_one_killed_part_way(cluster, tmp_path):
    program = runpy.run_path(str(CHECKOUT / "examples/humaneval.py"))["program"]
    with gzip.open(DATA) as lines:
        problems = [json.loads(line) for line in lines]
    killed, in_flight = threading.Event(), []

    def kill_when_busy(victim):
        sleeping(victim)
        in_flight.extend(descendants(raylet(victim)) if count("sleep", raylet(victim)) else ())
        cluster.remove_node(victim, allow_graceful=False)
        killed.set()

    def jobs():
        for number, problem in enumerate(problems):
            if number == 4:  # The second node joins a batch that has begun.
                threading.Thread(target=kill_when_busy, args=[join(cluster)]).start()
            code = program(problem, problem["canonical_solution"], problem["task_id"])
            if number >= 80 and not killed.is_set():  # Slowed, so as to be caught running.
                code = f"import subprocess; subprocess.run(['sleep', '1'])\n{code}"
            yield {"id": problem["task_id"], "code": code}

    results = list(run_many(jobs(), engine="ray", audit=tmp_path / "log"))
    tasks = [problem["task_id"] for problem in problems]
    assert len(tasks) == 164
    assert [(r.id, r.ok, r.stdout) for r in results] == [(task, True, task) for task in tasks]
    assert in_flight and eventually(lambda: not any(map(is_running, in_flight)))
    runs = [record for record in records(tmp_path / "log") if record["kind"] == "run"]
    lost = [run for run in runs if run["reason"] == "error"]
    ended = [run["code_sha256"] for run in runs if run["reason"] == "exited"]
    assert len(ended) == len(set(ended)) == 164
    assert lost and all(
        "was lost" in run["message"] and run["code_sha256"] in ended for run in lost
    )
