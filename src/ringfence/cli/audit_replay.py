"""`ringfence audit replay`: a recorded run, again."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ringfence.audit import replay
from ringfence.cli.audit_log import audit_option, audited, log_to_read
from ringfence.cli.audit_show import ending, program
from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import Denied
from ringfence.events import Request
from ringfence.policy.fields import FIELDS

if TYPE_CHECKING:
    from ringfence.result import Result

_LAST_LINES = 20


@click.command("replay")
@click.argument("words", nargs=-1, metavar="[FILE] [NUMBER]")
@audit_option
@click.option("-y", "--yes", is_flag=True, help="Use a policy wider than the default unasked.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def command(words: tuple[str, ...], audit: str | None, yes: bool, as_json: bool) -> int:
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
    _show(plan)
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
        print("\n".join(map(printable, _report(plan, result, [*differences]))))
    return 1 if differences else 0


def _show(plan: replay.Replay) -> None:
    lines = program(plan.record).split("\n")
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

    # The question has the fields itself, since stderr may not be the terminal.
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


def _report(plan: replay.Replay, result: Result, differences: list[str]) -> list[str]:
    lines = []
    for name, text in (
        ("stdout", result.stdout),
        ("stderr", result.stderr),
        ("value", result.value),
    ):
        lines += [f"{name}: {line[:400]}" for line in (text or "").splitlines()[-_LAST_LINES:]]
    now = ending({"reason": result.reason, "exit_code": result.exit_code, "signal": result.signal})
    if not differences:
        output = "with the same output" if plan.compares_output else "output not compared"
        return [*lines, f"the outcome matches: {now}, {output}"]
    if differences == ["output_sha256"]:
        return [*lines, f"the outcome differs: {now} again, but with other output"]
    return [*lines, f"the outcome differs: {ending(plan.record)} then, {now} now"]
