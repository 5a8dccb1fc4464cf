"""`ringfence doctor`: what this host can enforce, and the fix for what it can't."""

import os
import platform
from typing import Any

import click

from ringfence import __version__, backends
from ringfence.backends.base import Backend
from ringfence.cli.messages import print_json, printable
from ringfence.errors import RingfenceError, Unavailable
from ringfence.policy import Policy
from ringfence.sandbox.blocking import run


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(as_json: bool) -> int:
    """Check what this host can enforce, and run `true` in a real sandbox.

    The exit status is 0 if that run worked, and 1 if not.

    \b
    Examples:
      ringfence doctor
      ringfence doctor --json
    """
    trial = _trial()
    report = {
        "ok": trial["ok"],
        "version": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "uid": os.geteuid(),
        "backends": [_examine(backend) for backend in backends.installed()],
        "trial": trial,
    }
    if as_json:
        print_json(report, indent=2)
    else:
        _draw(report)
    return 0 if trial["ok"] else 1


def _trial() -> dict[str, Any]:
    try:
        result = run(["true"], timeout=10)
    except RingfenceError as error:
        return {"ok": False, "backend": None, "message": str(error)}
    return {"ok": result.ok, "backend": result.backend, "message": result.message}


def _examine(backend: Backend) -> dict[str, Any]:
    enforced, problem = {}, None
    try:
        enforced = backend.assess(Policy(backend=backend.name))
    except Unavailable as error:
        problem = str(error)
    return {
        "name": backend.name,
        "level": backend.level,
        "available": problem is None,
        "problem": problem,
        "enforced": enforced,
        "findings": [
            {"name": found.name, "ok": found.ok, "detail": found.detail, "fix": found.fix}
            for found in backend.diagnose()
        ],
    }


def _draw(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    heading = "ringfence {version}, Python {python}, {system}, uid {uid}"
    console.print(heading.format_map(report), soft_wrap=True)
    for backend in report["backends"]:
        console.print(f"\n{backend['name']} ({backend['level']})", style="bold")
        # Folded, never cut: a fix may be a long command.
        table = Table("", "", Column(overflow="fold"), box=None, show_header=False)
        for found in backend["findings"]:
            mark = Text("ok", "green") if found["ok"] else Text("no", "yellow")
            table.add_row(mark, found["name"], printable(found["detail"]))
            if found["fix"] and not found["ok"]:
                table.add_row("", "", f"fix: {printable(found['fix'])}")
        console.print(table)
        if backend["problem"]:
            console.print(f" Can't enforce the default policy: {printable(backend['problem'])}")
    trial = report["trial"]
    if trial["ok"]:
        console.print(f"\nReady: `true` ran in a sandbox on {trial['backend']}.", style="green")
    else:
        console.print(f"\nNot ready: {printable(trial['message'])}", style="red", soft_wrap=True)
