"""What a run was refused, and what would allow it."""

import json
import shlex
from collections.abc import Iterable

from ringfence.cli.messages import say
from ringfence.policy.fields import FIELDS
from ringfence.result import Denial

_KEPT = 1000
_SHOWN, _EXPLAINED = 10, 50
_WIDEST = 400  # Characters of a target or a fix.


class Denials:
    """Each denial once, in the order in which they came."""

    def __init__(self) -> None:
        self._seen: dict[Denial, Denial] = {}

    def add(self, denials: Iterable[Denial]) -> None:
        for denial in denials:
            # Those that are no mere refusal, such as a new git hook, can't be crowded out.
            has_room = len(self._seen) < _KEPT * (2 if denial.kind == "protected" else 1)
            if denial.allow if denial in self._seen else has_room:
                self._seen[denial] = denial

    def all(self) -> list[Denial]:
        return list(self._seen.values())

    def report(self, *, explain: bool) -> None:
        kinds: dict[str, list[Denial]] = {}
        for denial in self.all():
            kinds.setdefault(denial.kind, []).append(denial)
        most, shown = _EXPLAINED if explain else _SHOWN, []
        for kind, denials in kinds.items():
            shown += denials[:most]
            for denial in denials[:most]:
                say(f"{kind}: {_cut(denial.target)}; {_cut(denial.fix)}")
            if len(denials) > most:
                say(f"{kind}: and {len(denials) - most} more; --json lists them")
        if explain:
            _suggest(shown)


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}…"


def _suggest(denials: list[Denial]) -> None:
    wanted: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(denial.allow for denial in denials if denial.allow):
        if _is_faithful(name, value):
            wanted.setdefault(name, []).append(value)
    if not wanted:
        return
    flags = (
        f"--{name.replace('_', '-')} {shlex.quote(value)}"
        for name, values in wanted.items()
        for value in values
    )
    say("if you trust the program with these, add the flags:", details=[" ".join(flags)])
    say("or add to a policy file:", details=[_toml(*item) for item in wanted.items()])


def _is_faithful(name: str, value: str) -> bool:
    """Whether the value, which the program chose, reads as it looks and as a single item."""
    splits = "," in value and FIELDS[name].kind.metavar == "HOST"
    return value.isprintable() and len(value) <= _WIDEST and not splits


def _toml(name: str, values: list[str]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    if "=" not in FIELDS[name].kind.metavar:
        return f"{name} = [{', '.join(map(quoted, values))}]"
    table = dict(value.partition("=")[::2] for value in values)
    return f"{name} = {{ {', '.join(f'{quoted(k)} = {quoted(v)}' for k, v in table.items())} }}"
