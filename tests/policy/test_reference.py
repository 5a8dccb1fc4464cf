"""Keeps docs/reference/policy.md true to the table of fields. Run this file to rewrite that part."""

import re
from itertools import groupby
from pathlib import Path

from ringfence import Policy
from ringfence.policy.fields import FIELDS, PRESETS

PAGE = Path(__file__).parents[2] / "docs/reference/policy.md"
GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end generated -->)")


def reference():
    lines = []
    for group, rows in groupby(FIELDS.items(), lambda row: row[1].group):
        lines += [
            "",
            f"### {group}",
            "",
            "| Field | Value | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for name, field in rows:
            value = ", ".join(f"`{word}`" for word in field.kind.metavar.split("|"))
            many = "list of " if field.kind.combine else ""
            default = f"`{shown}`" if (shown := field.show(field.default)) else "empty"
            lines.append(f"| `{name}` | {many}{value} | {default} | {field.help} |")
    lines += ["", "## Presets", "", "| Preset | Sets |", "|---|---|"]
    for preset, fields in PRESETS.items():
        policy = Policy(**fields)
        sets = (f"`{name}={FIELDS[name].show(getattr(policy, name))}`" for name in fields)
        shown = ", ".join(sets).replace(f"={Path.home()}`", "=~`")
        lines.append(f"| `{preset}` | {shown or 'Nothing.'} |")
    return "\n".join([*lines, "", ""])


def test_the_reference_page_is_current():
    assert GENERATED.search(PAGE.read_text())[0] == reference(), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(lambda _: reference(), PAGE.read_text()))
