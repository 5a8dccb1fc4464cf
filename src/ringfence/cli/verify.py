"""`ringfence verify`: see the sandbox hold on this host."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ringfence.cli.flags import PolicyCommand, policy_options
from ringfence.cli.messages import print_json, printable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.verify import Report, Status

_COLOURS: dict[Status, str] = {
    "passed": "green",
    "failed": "bold red",
    "untested": "yellow",
    "not applicable": "dim",
}


@click.command("verify", cls=PolicyCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@policy_options
def command(policy: Policy, as_json: bool) -> int:
    """Try to read, write, connect, exhaust, gain privilege and persist from inside a sandbox.

    Each probe first shows that its action works when allowed, and is "untested" if it doesn't.
    Probes aim only at files and listeners of their own, and set their own limits and workspace.

    The exit status is 1 if a protection failed.

    \b
    Examples:
      ringfence verify
      ringfence verify --backend native --json
      ringfence verify --policy ci.toml
    """
    from ringfence.verify import verify

    report = verify(policy)
    counts: dict[str, int] = {status: report.count(status) for status in _COLOURS}
    if as_json:
        probes = [asdict(outcome) for outcome in report.outcomes]
        head = {"ok": not counts["failed"], "backend": report.backend}
        totals = {status.replace(" ", "_"): count for status, count in counts.items()}
        print_json({**head, **totals, "probes": probes}, indent=2)
    else:
        _draw(report)
        print(f"\n{report.backend}: {', '.join(f'{n} {status}' for status, n in counts.items())}")
    return 1 if counts["failed"] else 0


def _draw(report: Report) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A line for each probe, for grep and logs.
    detail = Column("What happened", overflow="fold")
    table = Table(Column(no_wrap=True), Column("Probe", no_wrap=True), "Tries to", detail, box=None)
    for outcome in report.outcomes:
        status = Text(outcome.status, _COLOURS[outcome.status])
        table.add_row(status, outcome.name, outcome.tries, printable(outcome.detail))
    console.print(table)
