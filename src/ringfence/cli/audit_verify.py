"""`ringfence audit verify`: whether the log is as it was written."""

import re
from dataclasses import asdict

import click

from ringfence.audit.verification import Verdict, verify
from ringfence.cli.audit_log import audit_option, log_to_read
from ringfence.cli.changes import count
from ringfence.cli.messages import print_json, printable


def _hash(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise click.BadParameter(f"{text!r} is not a head; give all 64 digits that verify printed")
    return text and text.lower()


@click.command("verify")
@click.argument("file", required=False)
@audit_option
@click.option("--head", metavar="HASH", callback=_hash, help="A head that was printed earlier.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def command(file: str | None, audit: str | None, head: str | None, as_json: bool) -> int:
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
        print("\n".join(map(printable, _report(verdict))))
    return 1 if verdict.fault else 0


def _report(verdict: Verdict) -> list[str]:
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
