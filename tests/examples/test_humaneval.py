import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("HUMANEVAL", CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"))


@pytest.fixture
def problems():
    if not DATA.exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(DATA) as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture
def toy(tmp_path):
    test = "def check(candidate):\n    assert candidate() == 1\n"
    problem = {"task_id": "t", "prompt": "def one():\n", "test": test, "entry_point": "one"}
    (tmp_path / "toy.jsonl").write_text(json.dumps(problem))
    return tmp_path / "toy.jsonl"


@pytest.fixture
def score(tmp_path):
    def run(data, samples, *flags):
        lines = (json.dumps({"task_id": task, "completion": text}) for task, text in samples)
        (tmp_path / "samples.jsonl").write_text("\n".join(lines))
        argv = [CHECKOUT / "examples/humaneval.py", data, tmp_path / "samples.jsonl", *flags]
        return subprocess.run([sys.executable, *argv], capture_output=True, text=True)

    return run


def test_every_reference_solution_passes(problems, score):
    done = score(DATA, [(p["task_id"], p["canonical_solution"]) for p in problems])
    assert done.stdout == "164 of 164 samples passed, on 164 of 164 tasks\npass@1: 1.0000\n"


def test_no_empty_solution_passes(problems, score):
    done = score(DATA, [(p["task_id"], "    return None\n") for p in problems])
    assert done.stdout == "0 of 164 samples passed, on 164 of 164 tasks\npass@1: 0.0000\n"


def test_pass_at_k_is_the_unbiased_estimate(toy, score):
    done = score(toy, [("t", f"    return {n}") for n in (1, 1, 0, 0, 0)], "-k", "1", "2", "4", "6")
    assert done.stdout.splitlines()[1:] == ["pass@1: 0.4000", "pass@2: 0.7000", "pass@4: 1.0000"]


def test_exiting_early_with_status_zero_is_no_pass(toy, score):
    exits = ["    raise SystemExit(0)", "    import os; os._exit(0)", "    return 0\nexit()"]
    assert score(toy, [("t", text) for text in exits]).stdout.startswith("0 of 3 ")


def test_a_right_answer_passes_whatever_it_prints(toy, score):
    done = score(toy, [("t", "    print('x' * 3_000_000)\n    return 1")])
    assert done.stdout.startswith("1 of 1 ")


def test_an_unknown_task_gives_a_message_and_no_score(toy, score):
    done = score(toy, [("other", "    return 1")])
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "humaneval: the data file has no task 'other'\n"
