"""`ringfence doctor`: what this host can enforce, and the fix for what it can't."""

import os
import platform
import shutil
import textwrap
from typing import TypedDict

import click

from ringfence import __version__
from ringfence.backends import selection
from ringfence.backends.selection import AUTOMATIC
from ringfence.cli.messages import print_json, printable
from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.sandbox.sync import run


class _Trial(TypedDict):
    ok: bool
    backend: str | None
    message: str


class _Finding(TypedDict):
    name: str
    ok: bool
    detail: str
    fix: str


class _BackendReport(TypedDict):
    name: str
    level: str | None
    automatic: bool
    available: bool
    problem: str | None
    enforced: dict[str, str]
    findings: list[_Finding]


class _Report(TypedDict):
    """What --json prints."""

    ok: bool
    version: str
    python: str
    system: str
    uid: int
    auto: str | None
    backends: list[_BackendReport]
    trial: _Trial


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(as_json: bool) -> int:
    """Show what each back end enforces here, or its fix, and run `true` in a real sandbox.

    The exit status is 0 if that run worked, and 1 if not.

    \b
    Examples:
      ringfence doctor
      ringfence doctor --json
    """
    trial = _trial()
    report: _Report = {
        "ok": trial["ok"],
        "version": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "uid": os.geteuid(),
        "auto": trial["backend"],
        "backends": [_examine(name) for name in selection.names()],
        "trial": trial,
    }
    if as_json:
        print_json(report, indent=2)
    else:
        _draw(report)
    return 0 if trial["ok"] else 1


def _trial() -> _Trial:
    try:
        result = run(["true"], timeout=10)
    except RingfenceError as error:
        return {"ok": False, "backend": None, "message": str(error)}
    return {"ok": result.ok, "backend": result.backend, "message": result.message}


def _examine(name: str) -> _BackendReport:
    entry: _BackendReport = {
        "name": name,
        "level": None,
        "automatic": name in AUTOMATIC,
        "available": False,
        "problem": None,
        "enforced": {},
        "findings": [],
    }
    try:
        backend = selection.load(name)
        entry["level"] = backend.level
        entry["findings"] = [
            {"name": found.name, "ok": found.ok, "detail": found.detail, "fix": found.fix}
            for found in backend.diagnose()
        ]
        # Ask for the back end's own level, or one weaker than the default would be refused.
        level = "process" if backend.level == "vm" else backend.level
        policy = Policy(backend=name, isolation=level)
        entry["enforced"] = selection.choose(policy).assess(policy)
        entry["available"] = True
    except RingfenceError as error:
        entry["problem"] = str(error)
    except Exception as error:  # One broken back end must not hide the others.
        entry["problem"] = f"it is broken ({type(error).__name__}: {error})"
    return entry


def _draw(report: _Report) -> None:
    click.echo("ringfence {version}, Python {python}, {system}, uid {uid}".format_map(report))
    for backend in report["backends"]:
        title = f"{backend['name']} ({backend['level'] or 'level unknown'})"
        status = _status(backend, report["auto"])
        click.echo(f"\n{click.style(printable(title), bold=True)}: {status}")
        for found in backend["findings"]:
            _draw_finding(found)
        if backend["problem"]:
            _item("why", backend["problem"].removeprefix("backend: "))
        if backend["enforced"]:
            _item("enforces", _by_mechanism(backend["enforced"]))
    trial = report["trial"]
    if trial["ok"]:
        click.secho(f"\nReady: `true` ran in a sandbox on {trial['backend']}.", fg="green")
    else:
        lines = map(printable, trial["message"].splitlines())
        click.secho("\nNot ready: " + "\n  ".join(lines), fg="red")


def _status(backend: _BackendReport, auto: str | None) -> str:
    if not backend["available"]:
        return click.style("unavailable", fg="yellow")
    if backend["name"] == auto:
        return click.style("available, and auto takes it", fg="green")
    return "available" if backend["automatic"] else "available, only by name"


def _draw_finding(found: _Finding) -> None:
    _item("ok" if found["ok"] else "no", f"{found['name']}: {found['detail']}")
    if found["fix"] and not found["ok"]:
        sentence, *commands = found["fix"].splitlines()
        _item("fix", sentence)
        # Neither indented nor wrapped, so that they can be pasted.
        for line in ["", *commands, ""] if commands else ():
            click.echo(printable(line))


def _by_mechanism(enforced: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for restriction, mechanism in enforced.items():
        groups.setdefault(mechanism, []).append(restriction)
    return "; ".join(f"{', '.join(names)} ({mechanism})" for mechanism, names in groups.items())


def _item(label: str, text: str) -> None:
    start, width = f"  {label:<9}", min(shutil.get_terminal_size((100, 0)).columns, 100)
    lines = textwrap.wrap(
        printable(text), max(width - len(start), 30), break_long_words=False, break_on_hyphens=False
    )
    click.echo(start + f"\n{' ' * len(start)}".join(lines))
