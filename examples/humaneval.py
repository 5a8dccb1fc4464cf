"""Score a model's HumanEval samples, each in its own sandbox, and print pass@k.

    python examples/humaneval.py HumanEval.jsonl.gz samples.jsonl -k 1 10 --timeout 5

Each line of the samples file is {"task_id": ..., "completion": ...}, where the completion
continues the problem's prompt.
"""

import argparse
import gzip
import json
import math
import secrets
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ringfence


def read(path: Path, *keys: str) -> Iterator[dict[str, str]]:
    """The records of a JSON Lines file, each of which must have text under `keys`."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            for key in keys:
                if not isinstance(record, dict) or not isinstance(record.get(key), str):
                    raise ValueError(f'{path}, line {number}: "{key}" is missing or is not text')
            yield record


def program(problem: dict[str, str], completion: str, proof: str) -> str:
    """A sample and its tests. `proof` is printed only if the tests run to their end."""
    source = f"{problem['prompt']}{completion}\n{problem['test']}\ncheck({problem['entry_point']})"
    # Fresh globals keep a sample's `if __name__ == "__main__"` block from running.
    return f"import os\nexec({source!r}, {{}})\nos.write(1, {proof.encode()!r})"


def grade(
    problems: dict[str, dict[str, str]], samples: Iterable[dict[str, str]], **fields: Any
) -> dict[str, list[bool]]:
    """For each task, whether each of its samples passed."""
    # Status 0 isn't enough, since a sample can exit before its tests run.
    proof = secrets.token_hex(16)

    def jobs() -> Iterator[dict[str, str]]:
        for sample in samples:
            task = sample["task_id"]
            if task not in problems:
                raise ValueError(f"the data file has no task {task!r}")
            yield {"id": task, "code": program(problems[task], sample["completion"], proof)}

    passes = defaultdict(list)
    # Truncating lets a sample that is right but talkative finish.
    for result in ringfence.run_many(jobs(), overflow="truncate", **fields):
        if result.reason in ("error", "invalid"):
            raise ValueError(f"no score, as a sample of {result.id} didn't run: {result.message}")
        passes[result.id].append(result.ok and proof in result.stdout)
    return passes


def pass_at(k: int, passes: list[bool]) -> float:
    """The unbiased estimate of the chance that one or more of k samples pass."""
    return 1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="HumanEval.jsonl or HumanEval.jsonl.gz")
    parser.add_argument("samples", type=Path)
    parser.add_argument("-k", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--timeout", help="for each sample (default: the default policy's)")
    options = parser.parse_args()
    if min(options.k) < 1:
        parser.error("k must be 1 or more")

    fields = {"timeout": options.timeout} if options.timeout else {}
    try:
        records = read(options.data, "task_id", "prompt", "test", "entry_point")
        problems = {problem["task_id"]: problem for problem in records}
        passes = grade(problems, read(options.samples, "task_id", "completion"), **fields)
    except (OSError, EOFError, ValueError, ringfence.RingfenceError) as error:
        sys.exit(f"humaneval: {error}")
    if not passes:
        sys.exit(f"humaneval: {options.samples} has no samples")

    passed, total = sum(map(sum, passes.values())), sum(map(len, passes.values()))
    print(f"{passed} of {total} samples passed, on {len(passes)} of {len(problems)} tasks")
    for k in options.k:
        if all(len(each) >= k for each in passes.values()):
            print(f"pass@{k}: {statistics.fmean(pass_at(k, each) for each in passes.values()):.4f}")
        else:
            print(f"pass@{k} needs {k} samples of each task", file=sys.stderr)


if __name__ == "__main__":
    main()
