"""`ringfence batch`: runs a file of jobs, and writes a file of results."""

from __future__ import annotations

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from ringfence.cli.flags import PolicyCommand, audited, policy_options
from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import PolicyError
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.batch.files import Summary


@click.command("batch", cls=PolicyCommand)
@click.argument("jobs", type=click.File("rb"))
@click.option("-o", "--results", metavar="FILE", required=True, help="Where the results go.")
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Jobs at a time. [default: all cores]"
)
@click.option(
    "--engine",
    type=click.Choice(["local", "ray"]),
    default="local",
    help="Where jobs run: here, or on the Ray cluster at $RAY_ADDRESS. [default: local]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@policy_options
def command(
    policy: Policy,
    jobs: io.BufferedReader,
    results: str,
    workers: int | None,
    engine: str,
    as_json: bool,
) -> int:
    """Run each line of JOBS in a fresh sandbox, and write its result as a line of JSON.

    A line is like {"id": "a", "code": "print(1)"} or {"command": "date"}. JOBS may be gzipped, or
    "-" for stdin. After an interruption, the same command carries on where it stopped.

    The exit status is 0 when every job has its result, whatever the programs did, and 1 if
    ringfence itself failed on some.

    \b
    Examples:
      ringfence batch jobs.jsonl -o results.jsonl
      ringfence batch jobs.jsonl.gz -o results.jsonl --timeout 5 --workers 8 --json
    """
    if results == "-":
        raise click.UsageError("-o takes a file, which is what lets a batch resume")
    # Imported late, so that --help and a bad policy answer at once.
    from ringfence.audit import Recorder
    from ringfence.batch.files import run_file

    policy = audited(policy)
    if policy.audit:
        Recorder(policy.audit).ready()  # Fail once here, and not once for every job.
    start = time.monotonic()
    try:
        with _progress(jobs) as on_progress:
            summary = run_file(jobs, results, policy, workers, on_progress, engine)
    except KeyboardInterrupt:
        say("interrupted; the same command carries on from here")
        raise
    seconds = time.monotonic() - start
    if as_json:
        counts = {"total": summary.total, "resumed": summary.resumed, "ok": summary.ok}
        print_json({**counts, "reasons": dict(summary.reasons), "seconds": round(seconds, 3)})
    else:
        _print_summary(summary, seconds)
    return 1 if summary.reasons["error"] else 0


@contextmanager
def _progress(jobs: io.BufferedReader) -> Iterator[Callable[[Summary], None]]:
    if not sys.stderr.isatty():
        yield lambda summary: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=_count(jobs))
        yield lambda now: bar.update(task, completed=now.total, description=f"{now.ok} ok")


def _count(jobs: io.BufferedReader) -> int | None:
    """How many jobs there are, if the file can be read twice."""
    from ringfence.batch.files import read_lines

    if os.path.isfile(jobs.name):
        # A damaged file is reported when the batch gets that far.
        with suppress(PolicyError), open(jobs.name, "rb") as again:
            return sum(1 for _ in read_lines(again, jobs.name))
    return None


def _print_summary(summary: Summary, seconds: float) -> None:
    earlier = f", {summary.resumed} from an earlier run" if summary.resumed else ""
    print(f"{summary.total} results in {seconds:.1f} s{earlier}; {summary.ok} ok")
    for reason, count in summary.reasons.most_common():
        example = f"  (first: {summary.first[reason]})" if reason in ("invalid", "error") else ""
        print(printable(f"{count:>9}  {reason}{example}"))
