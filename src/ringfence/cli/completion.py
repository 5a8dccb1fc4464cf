"""What Tab offers for the value of each flag and argument. Loaded only when a shell asks."""

import functools
import os
from collections.abc import Iterable, Mapping

import click
from click.shell_completion import CompletionItem

from ringfence.policy.fields import PRESETS

_PATHS = {"FILE", "PATH", "GLOB", "PROGRAM", "DEVICE", "IMAGE"}
_PATH_ARGUMENTS = {"argv", "file", "path", "words"}


def offered(words: Mapping[str, str] | Iterable[str], typed: str) -> list[CompletionItem]:
    """The words that start as `typed` does. A mapping gives each its description."""
    helps = words if isinstance(words, Mapping) else dict.fromkeys(words, "")
    return [CompletionItem(w, help=helps[w] or None) for w in helps if w.startswith(typed)]


def add_completions(command: click.Command) -> None:
    """Give a completion function to each parameter that takes plain text."""
    for parameter in command.params:
        if parameter.type is click.STRING:
            vars(parameter)["shell_complete"] = functools.partial(_values, parameter)
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        add_completions(inner)


def _values(parameter: click.Parameter, ctx: click.Context, typed: str) -> list[CompletionItem]:
    name, forms = parameter.name, (parameter.metavar or "").split("|")
    if name == "preset":
        return offered(list(PRESETS), typed)
    if name == "backend":
        from ringfence.backends.selection import names

        return offered(["auto", *names()], typed)
    if name == "argv" and typed and "/" not in typed and not ctx.params.get("argv"):
        return offered(_programs(typed), typed)
    words = offered(filter(str.islower, forms), typed)
    if name in ("workspace", "folder"):
        return [CompletionItem(typed, type="dir")]
    if (name in _PATH_ARGUMENTS or _PATHS.intersection(forms)) and not (typed and words):
        return [CompletionItem(typed, type="file")]  # The shell lists them, in its own way.
    return words


def _programs(start: str) -> list[str]:
    from glob import escape, glob

    found = (p for top in os.get_exec_path() for p in glob(f"{escape(f'{top}/{start}')}*"))
    return sorted({os.path.basename(path) for path in found if os.access(path, os.X_OK)})
