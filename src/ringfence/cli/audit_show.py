"""`ringfence audit show`: the records, filtered."""

import json
import shlex
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from ringfence.audit import chain, reader
from ringfence.cli.audit_log import audit_option, log_to_read
from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import PolicyError
from ringfence.policy.values import parse_time

_WIDEST = 200  # Characters of a summary.


def _moment(ctx: click.Context, parameter: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone(UTC)
    with suppress(ValueError, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=parse_time(text))
    raise click.BadParameter(
        f"{text!r} is not a time; write it like 2h for two hours ago, or like 2030-01-31T09:00"
    )


@click.command("show")
@click.argument("file", required=False)
@audit_option
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Like run. [repeatable]")
@click.option("--sandbox", metavar="ID", default="", help="A sandbox's id, or how it starts.")
@click.option("--since", metavar="TIME", callback=_moment, help="Like 2h, or 2030-01-31T09:00.")
@click.option("--until", metavar="TIME", callback=_moment, help="As for --since.")
@click.option("-f", "--follow", is_flag=True, help="Go on to show new records as they come.")
@click.option("--json", "as_json", is_flag=True, help="Print whole records, one to a line.")
def command(
    file: str | None,
    audit: str | None,
    kinds: tuple[str, ...],
    sandbox: str,
    since: datetime | None,
    until: datetime | None,
    follow: bool,
    as_json: bool,
) -> None:
    """List the log's records, oldest first. This doesn't verify them.

    A run that is going on, or whose caller was killed, is listed as unfinished.

    \b
    Examples:
      ringfence audit show --kind run --since 1h
      ringfence audit show --kind denial --kind approval --follow
      ringfence audit show ci.jsonl --json
    """
    path = log_to_read(file, audit)
    wanted = [kind for given in kinds for kind in given.split(",")]
    began = datetime.now(UTC)
    unfinished = set() if as_json else _unfinished(path, must_exist=not follow)
    for line in reader.follow(path) if follow else reader.read(path):
        record = line.record()
        if record is None:
            say(
                f"skipped {line.place}, which {'is no record' if line.finished else 'is cut short'}"
            )
            continue
        kind, time = record.get("kind"), _time(record)
        if kind == "start" and not as_json:
            # A run takes one line: that of its end, or of its start while it has no end.
            if unfinished and chain.claimed(line.data) in unfinished:
                record |= {"kind": "run", "reason": "unfinished"}
            elif "start" not in wanted and (wanted or not (time and time > began)):
                continue
        if wanted and kind not in wanted and record.get("kind") not in wanted:
            continue
        if not str(record.get("sandbox", "")).startswith(sandbox):
            continue
        if (since and not (time and time >= since)) or (until and not (time and time <= until)):
            continue
        if as_json:
            print_json(record)
        else:
            print(printable(_summary(record, time)))
        if follow:
            sys.stdout.flush()


def _unfinished(path: str, *, must_exist: bool) -> set[chain.Link]:
    """The starts in the log that have no end: the run goes on, or its caller was killed."""
    starts: dict[int | None, chain.Link] = {}
    try:
        for line in reader.read(path):
            if b'"kind":"start"' in line.data[:128] and (link := chain.claimed(line.data)):
                starts[link.number] = link
            else:
                starts.pop(reader.start_of(line), None)
    except PolicyError:
        if must_exist:
            raise
    return set(starts.values())


def _time(record: dict[str, Any]) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(record.get("time"))).astimezone()
    return None


def _summary(record: dict[str, Any], time: datetime | None) -> str:
    found = record.get
    if found("kind") == "run":
        details = f"{ending(record)}: {program(record)}"
    elif found("kind") == "start":
        details = program(record)
    elif isinstance(data := found("data"), dict):
        details = " ".join(f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in data.items())
    else:
        details = ""
    when = time.strftime("%Y-%m-%d %H:%M:%S") if time else "?"
    text = f"{found('number')!s:>6}  {when}  {found('sandbox') or '-'!s:12}  {found('kind')!s:10}"
    text = f"{text}  {details}".rstrip()
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."


def ending(outcome: dict[str, Any]) -> str:
    reason = outcome.get("reason", "unfinished")
    number = {"exited": outcome.get("exit_code"), "signaled": outcome.get("signal")}.get(
        str(reason)
    )
    return f"{reason}" if number is None else f"{reason} {number}"


def program(record: dict[str, Any]) -> str:
    given = record.get("command") if record.get("code") is None else record["code"]
    return shlex.join(map(str, given)) if isinstance(given, list) else str(given)
