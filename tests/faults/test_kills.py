"""Each of ringfence's processes is killed at random moments. The callers check what follows."""

import os
import re
import subprocess
import sys
import threading
import time
from random import Random

import pytest
from hosts import engine as engines

import ringfence
from ringfence import SandboxError, Unavailable


@pytest.mark.parametrize("victim", ["fork_server", "guest"])
def test_a_call_gives_the_right_answer_or_says_that_the_sandbox_died(caller, isolation, victim):
    outcomes = set(
        caller("struck", isolation, victim, {"fork_server": 5, "guest": 10}[victim]).splitlines()
    ) - {"ok"}
    assert all(outcome.startswith("SandboxError: the sandbox died: ") for outcome in outcomes)
    # On landlock a sandbox outlives its fork server.
    assert outcomes or victim == "fork_server"


@pytest.mark.parametrize("isolation", ["native"], indirect=True)
def test_a_killed_proxy_costs_only_the_connections_that_were_open(caller, isolation):
    outcomes = caller("struck", isolation, "proxy", 5).splitlines()
    assert outcomes and all(outcome.startswith(("ok", "Cut:")) for outcome in outcomes)


def test_a_killed_caller_leaves_nothing_that_the_next_does_not_sweep(caller, isolation, tmp_path):
    held = caller("doomed", isolation).splitlines()
    assert held and not any(map(os.path.exists, held))
    argv = [sys.executable, "-m", "ringfence", "audit", "verify", tmp_path / "audit.jsonl"]
    subprocess.run(argv, check=True)


@pytest.mark.only("docker")
def test_a_killed_engine_is_named_and_the_next_one_serves(backend, monkeypatch):
    monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    chance = Random(os.environ.get("FAULT_SEED", "0"))
    for _ in range(2 * int(os.environ.get("FAULT_ROUNDS", 1))):
        with engines.start(backend, image=False) as doomed:
            for name, value in doomed.variables().items():
                monkeypatch.setenv(name, value)
            began = time.monotonic()
            assert ringfence.run(["echo", "a"]).stdout == "a\n"
            killer = threading.Timer(chance.uniform(0, time.monotonic() - began), doomed.kill)
            killer.start()
            try:
                with pytest.raises((SandboxError, Unavailable), match=re.escape(doomed.host)):
                    while True:
                        assert ringfence.run(["echo", "a"]).stdout == "a\n"
            finally:
                killer.join()
