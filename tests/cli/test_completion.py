"""Tab in real shells, and the examples in every --help."""

import itertools
import os
import re
import shlex
import subprocess
import sysconfig

import click
import leftovers
import pytest

from ringfence.cli.entry import group

PATH = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
SHELLS = {
    "bash": ("bash --norc", 'eval "$(_RINGFENCE_COMPLETE=bash_source ringfence)"'),
    "zsh": ("zsh -f", 'eval "$(_RINGFENCE_COMPLETE=zsh_source ringfence)"'),
    "fish": ("fish --no-config --private", "_RINGFENCE_COMPLETE=fish_source ringfence | source"),
}
ENDINGS = [
    ("doc", "tor"),
    ("run --preset stri", "ct"),
    ("run --policy jo", "bs.jsonl"),
    ("run --backend landl", "ock"),
    ("run --workspace-mode ov", "erlay"),
    ("run --allow-ho", "sts"),
    ("run --workspace pr", "oject"),
    ("run -- sha256s", "um"),
    ("audit verify jo", "bs.jsonl"),
    ("batch jobs.jsonl --engine r", "ay"),
]


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_values(shell, pane, tmp_path):
    leftovers.require(shell)
    (tmp_path / "project").mkdir()
    (tmp_path / "jobs.jsonl").touch()
    start, set_up = SHELLS[shell]
    pane.type(shlex.join(["exec", "env", f"PATH={PATH}", f"HOME={tmp_path}", *start.split()]))
    if shell == "zsh":
        pane.type("autoload compinit; compinit -uD")
    pane.type(f"{set_up}; printf '\\n%s\\n' ready")
    pane.shows("ready")
    for typed, rest in ENDINGS if shell == "bash" else ENDINGS[:3]:
        # fish shows a guess ahead of the cursor, so a mark is typed after the completion.
        pane.press("-l", "--", f"ringfence {typed}\t@")
        done = re.compile(f"ringfence {typed}{rest}[/ ]?@")
        pane.until(lambda lines, done=done: done.search(lines[-1]))
        pane.press("C-u")


def test_the_help_says_how_to_turn_completion_on():
    shown = subprocess.check_output(["ringfence", "--help"], env={**os.environ, "PATH": PATH})
    assert [shell for shell, (_, line) in SHELLS.items() if line.encode() not in shown] == []


def commands(command=group, path=("ringfence",)):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


def test_every_help_has_an_example_of_its_command_and_every_example_has_real_flags():
    known = dict(commands())
    assert ("ringfence", "image", "pull") in known
    for path, command in known.items():
        text = command.get_help(click.Context(command)).partition("Examples:")[2]
        lines = [line for line in text.partition("\n\n")[0].splitlines() if "ringfence " in line]
        examples = [shlex.split(line[line.index("ringfence ") :]) for line in lines]
        assert any(tuple(words[: len(path)]) == path for words in examples), path
        for words in examples:
            meant = known.get(tuple(words[:3])) or known[tuple(words[:2])]
            flags = {flag for each in meant.params for flag in each.opts + each.secondary_opts}
            ours = itertools.takewhile(lambda word: word not in ("--", "|"), words)
            assert {word for word in ours if word.startswith("--")} <= flags, words
