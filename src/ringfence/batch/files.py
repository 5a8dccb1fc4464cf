"""A batch from a jobs file to a results file."""

import io
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ringfence.batch import results
from ringfence.batch.jobs_file import Line, read_lines
from ringfence.batch.results_file import open_results
from ringfence.policy import Policy
from ringfence.sandbox.runtime.waiting import iterate


@dataclass
class Summary:
    """Counts over the whole results file, with what an earlier run left in it."""

    total: int = 0
    resumed: int = 0
    ok: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # The first message of each reason.

    def add(self, record: dict[str, Any]) -> None:
        self.total += 1
        self.ok += record.get("ok") is True
        self.reasons[record["reason"]] += 1
        self.first.setdefault(record["reason"], record["message"])


def run_file(
    jobs: io.BufferedReader,
    output: str,
    policy: Policy,
    workers: int | None,
    on_progress: Callable[[Summary], None],
    engine: str = "local",
) -> Summary:
    """Run the jobs that `output` has no result for yet, and append theirs."""
    summary = Summary()
    lines = read_lines(jobs, jobs.name)
    unanswered: deque[Line] = deque()

    def remaining() -> Iterator[object]:
        for line in lines:
            unanswered.append(line)
            yield line.job()

    with open_results(output) as file:
        for record in file.resume(lines):
            summary.add(record)
            summary.resumed += 1
            on_progress(summary)
        with closing(iterate(results(remaining(), policy, workers, engine))) as answers:
            for result in answers:
                summary.add(file.append(unanswered.popleft(), result))
                on_progress(summary)
    return summary
