"""`ringfence audit`: shows the audit log, verifies its hash chain, or replays a recorded run."""

from __future__ import annotations

import json
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from ringfence.audit import chain, reader, replay
from ringfence.audit.verification import Verdict, verify
from ringfence.cli.changes import count
from ringfence.cli.flags import audit_option, audited, log_to_read
from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import Denied, PolicyError
from ringfence.events import Request
from ringfence.policy.fields import FIELDS
from ringfence.policy.kinds import parse_time

if TYPE_CHECKING:
    from ringfence.result import Result

_WIDEST = 200  # Characters of a summary.
_LAST_LINES = 20


@click.group("audit", invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Show, verify or replay what the audit log has recorded.

    \b
    Examples:
      ringfence audit show --since 1h
      ringfence audit verify
      ringfence audit replay
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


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


@command.command("show")
@click.argument("file", required=False)
@audit_option
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Like run. [repeatable]")
@click.option("--sandbox", metavar="ID", default="", help="A sandbox's id, or how it starts.")
@click.option("--since", metavar="TIME", callback=_moment, help="Like 2h, or 2030-01-31T09:00.")
@click.option("--until", metavar="TIME", callback=_moment, help="As for --since.")
@click.option("-f", "--follow", is_flag=True, help="Go on to show new records as they come.")
@click.option("--json", "as_json", is_flag=True, help="Print whole records, one to a line.")
def show_records(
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
            # Show one line for each run: its end record, or its start record if it has no end.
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
    """The start records with no end record: the run is still going, or its caller was killed."""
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
        details = f"{_ending(record)}: {_program(record)}"
    elif found("kind") == "start":
        details = _program(record)
    elif isinstance(data := found("data"), dict):
        details = " ".join(f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in data.items())
    else:
        details = ""
    when = time.strftime("%Y-%m-%d %H:%M:%S") if time else "?"
    text = f"{found('number')!s:>6}  {when}  {found('sandbox') or '-'!s:12}  {found('kind')!s:10}"
    text = f"{text}  {details}".rstrip()
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."


def _ending(outcome: dict[str, Any]) -> str:
    reason = outcome.get("reason", "unfinished")
    number = {"exited": outcome.get("exit_code"), "signaled": outcome.get("signal")}.get(
        str(reason)
    )
    return f"{reason}" if number is None else f"{reason} {number}"


def _program(record: dict[str, Any]) -> str:
    given = record.get("command") if record.get("code") is None else record["code"]
    return shlex.join(map(str, given)) if isinstance(given, list) else str(given)


def _parse_head(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise click.BadParameter(f"{text!r} is not a head; give all 64 digits that verify printed")
    return text and text.lower()


@command.command("verify")
@click.argument("file", required=False)
@audit_option
@click.option(
    "--head", metavar="HASH", callback=_parse_head, help="A head that was printed earlier."
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def verify_log(file: str | None, audit: str | None, head: str | None, as_json: bool) -> int:
    """Find the first record that was edited, removed or reordered, and print the head hash.

    Keep the head somewhere else. Given as --head later, it shows that all up to it is still there.
    The exit status is 1 if the log fails.

    \b
    Examples:
      ringfence audit verify
      ringfence audit verify ci.jsonl --head "$(cat ci.head)"
    """
    verdict = verify(log_to_read(file, audit), head)
    if as_json:
        print_json({"ok": not verdict.fault, **asdict(verdict)})
    else:
        print("\n".join(map(printable, _verdict_lines(verdict))))
    return 1 if verdict.fault else 0


def _verdict_lines(verdict: Verdict) -> list[str]:
    if verdict.fault:
        return [f"FAILED: {verdict.fault.message}"]
    lines = [f"ok: {count(verdict.records, 'record')}", f"head: {verdict.head}"]
    if (verdict.first or 1) > 1:
        lines.append(
            f"It starts at record {verdict.first}; older files were rotated out or removed."
        )
    if verdict.unfinished_bytes:
        lines.append("Its last line is cut short, as by a crash. The next write drops that line.")
    if verdict.since_head is None:
        lines.append(
            "Without --head, a cut tail or a full rewrite can't be seen. "
            "Keep the head elsewhere, and pass it as --head next time."
        )
    elif verdict.since_head:
        lines.append(
            f"All is intact up to the head that you gave. In the "
            f"{count(verdict.since_head, 'record')} since, a cut tail or a rewrite can't be seen."
        )
    else:
        lines.append("That is the head that you gave.")
    return lines


@command.command("replay")
@click.argument("words", nargs=-1, metavar="[FILE] [NUMBER]")
@audit_option
@click.option("-y", "--yes", is_flag=True, help="Use a policy wider than the default unasked.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def replay_run(words: tuple[str, ...], audit: str | None, yes: bool, as_json: bool) -> int:
    """Run a recorded run again under its policy, and say whether the outcome matches.

    NUMBER is what `ringfence audit show` lists it as; the default is the last run. If the policy
    is wider than the default, you are asked first. Changes to an overlay are dropped.

    The exit status is 1 if the outcome differs.

    \b
    Examples:
      ringfence audit replay
      ringfence audit replay ci.jsonl 42 --yes
    """
    numbers = [word for word in words if word.isdecimal() and len(word) < 19]
    files = [word for word in words if word not in numbers]
    if len(numbers) > 1 or len(files) > 1:
        raise click.UsageError("give one file and one number at the most")
    log = log_to_read(files[0] if files else None, audit)
    plan = replay.plan(replay.find_run(log, int(numbers[0]) if numbers else None), log)
    _show_plan(plan)
    if plan.wider and not yes:
        _ask(plan)
    result = _run(plan)
    differences = plan.differences(result)
    if as_json:
        print_json(
            {
                "number": plan.record.get("number"),
                "matches": not differences,
                "differences": {k: {"recorded": a, "now": b} for k, (a, b) in differences.items()},
                "output_compared": plan.compares_output,
                "missing": plan.missing,
                "result": result.to_dict(),
            }
        )
    else:
        print("\n".join(map(printable, _comparison_lines(plan, result, [*differences]))))
    return 1 if differences else 0


def _show_plan(plan: replay.Replay) -> None:
    lines = _program(plan.record).split("\n")
    lines += [f"(with {name}={value})" for name, value in plan.env.items()]
    lines += [f"(in {plan.cwd})"] * bool(plan.cwd)
    say(f"replaying run {plan.record.get('number')}:", details=lines)
    changed = [
        f"{'wider' * (name in plan.wider):5}  {name} = {row.show(getattr(plan.policy, name))}"
        for name, row in FIELDS.items()
        if getattr(plan.policy, name) != row.default
    ]
    say("under the default policy" + ", but for:" * bool(changed), details=changed)
    if plan.missing:
        say("it may need what wasn't kept:", details=plan.missing)


def _ask(plan: replay.Replay) -> None:
    from ringfence.approval.terminal import ask_on_terminal

    # Repeat the fields in the question, since stderr may not be the terminal.
    wider = {name: FIELDS[name].show(getattr(plan.policy, name)) for name in plan.wider}
    if not ask_on_terminal(Request("replay", "a policy wider than the default", wider)):
        raise Denied(
            f"nothing ran: the recorded policy is wider than the default in {', '.join(wider)}; "
            "agree on a terminal, or pass --yes"
        )


def _run(plan: replay.Replay) -> Result:
    from ringfence.sandbox.sync import Sandbox

    with Sandbox(audited(plan.policy)) as box:
        if isinstance(plan.program, list):
            return box.run(plan.program, env=plan.env, cwd=plan.cwd)
        if plan.how == "shell":
            return box.shell(plan.program)
        if plan.language is None:
            return box.run(plan.program, env=plan.env, cwd=plan.cwd)
        if plan.how == "run_cell":
            return box.run_cell(plan.program, language=plan.language)
        return box.run_code(plan.program, language=plan.language, env=plan.env, cwd=plan.cwd)


def _comparison_lines(plan: replay.Replay, result: Result, differences: list[str]) -> list[str]:
    lines = []
    for name, text in (
        ("stdout", result.stdout),
        ("stderr", result.stderr),
        ("value", result.value),
    ):
        lines += [f"{name}: {line[:400]}" for line in (text or "").splitlines()[-_LAST_LINES:]]
    now = _ending({"reason": result.reason, "exit_code": result.exit_code, "signal": result.signal})
    if not differences:
        output = "with the same output" if plan.compares_output else "output not compared"
        return [*lines, f"the outcome matches: {now}, {output}"]
    if differences == ["output_sha256"]:
        return [*lines, f"the outcome differs: {now} again, but with other output"]
    return [*lines, f"the outcome differs: {_ending(plan.record)} then, {now} now"]
