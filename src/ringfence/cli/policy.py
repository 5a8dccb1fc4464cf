"""`ringfence policy`: shows the policy and the plan that a set of flags gives. Nothing runs."""

from typing import TypedDict

import click

from ringfence.backends import selection
from ringfence.cli.flags import PolicyCommand, in_current_folder, policy_options
from ringfence.cli.messages import print_json, printable
from ringfence.errors import Unavailable
from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS
from ringfence.sandbox import javascript


class _Report(TypedDict):
    """What --json prints. Only `policy` is filled in if no back end can enforce it."""

    policy: dict[str, object]
    backend: str | None
    level: str | None
    enforced: dict[str, str]
    plan: dict[str, list[str]]


@click.command("policy", cls=PolicyCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@policy_options
def command(policy: Policy, as_json: bool) -> None:
    """Show the policy that `run` would use with these flags, and the plan it becomes.

    Nothing runs. The exit status is 125 if the policy is wrong or this host can't enforce it.

    \b
    Examples:
      ringfence policy --preset strict
      ringfence policy --policy ci.toml --memory 1GiB --json
    """
    policy = in_current_folder(policy)
    report: _Report = {
        "policy": policy.to_dict(),
        "backend": None,
        "level": None,
        "enforced": {},
        "plan": {},
    }
    problem = None
    try:
        backend = selection.choose(policy)
        report |= {"backend": backend.name, "level": backend.level}
        report |= {"enforced": backend.assess(policy), "plan": backend.describe(policy)}
        if backend.name != "wasm" and (permissions := javascript.describe(policy)):
            report["plan"] |= {"Deno's permissions, for JavaScript and TypeScript": permissions}
    except Unavailable as error:
        problem = error  # The policy is still worth showing.
    if as_json:
        print_json(report, indent=2)
    else:
        _print_report(policy, report)
    if problem:
        raise problem


def _print_report(policy: Policy, report: _Report) -> None:
    fields = {
        f"{'*' if name in policy.named else ' '} {name}": field.show(getattr(policy, name)) or "-"
        for name, field in FIELDS.items()
    }
    sections = {"Policy (* = set, not a default)": _aligned(fields)}
    if report["backend"]:
        title = f"Enforced by {report['backend']} ({report['level']})"
        sections[title] = _aligned(report["enforced"])
    sections |= {f"Plan: {title}": lines for title, lines in report["plan"].items() if lines}
    blocks = (
        "\n".join([click.style(title, bold=True), *(f"  {printable(line)}" for line in lines)])
        for title, lines in sections.items()
    )
    click.echo("\n\n".join(blocks))


def _aligned(rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"{name:{width}}  {value}" for name, value in rows.items()]
