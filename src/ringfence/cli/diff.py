"""`ringfence diff`: the changes that a run left, as a patch."""

import sys
from dataclasses import asdict

import click

from ringfence.changes import patch, selection, store
from ringfence.changes.edits import listed
from ringfence.changes.tree import Tree
from ringfence.cli import changes
from ringfence.cli.messages import print_json, printable, say

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.option("--list", "list_sets", is_flag=True, help="List the pending sets of every folder.")
@changes.set_options
@click.argument("words", nargs=-1, metavar="[ID] [PATH]...")
def command(words: tuple[str, ...], list_sets: bool, workspace: str | None, as_json: bool) -> None:
    """Show the changes that the latest run left in this folder, as a patch for `git apply`.

    \b
    Examples:
      ringfence diff
      ringfence diff src README.md
      ringfence diff --list
      ringfence diff 3fa9c1d2 --json
    """
    if list_sets:
        _list(workspace, as_json)
        return
    summary, paths = changes.pick(words, workspace)
    if summary is None:
        say(str(changes.nothing_pending(workspace)))
        if as_json:
            print_json({"id": None, "workspace": None, "changes": [], "diff": ""})
        return
    with store.locked(summary.workspace), Tree.of_workspace(summary.workspace) as host:
        kept = store.load(summary)
        edits = selection.beneath(kept.edits, selection.relative(paths, summary.workspace))
        text = patch.render(edits, host, kept.read)
    found = listed(edits)
    if as_json:
        heading = {"id": summary.id, "workspace": summary.workspace}
        print_json({**heading, "changes": changes.as_data(found), "diff": text})
        return
    _print(text)
    if protected := [change for change in found if change.protected]:
        changes.show("the host may execute these, so a commit takes them only by name:", protected)
    if in_git := sum(".git" in change.path.lower().split("/") for change in found):
        say(f"not in the patch: {changes.count(in_git)} under .git; --json lists them")
    changes.mention_others(summary)


def _list(workspace: str | None, as_json: bool) -> None:
    sets = changes.sets_of(workspace) if workspace else store.summaries()
    if as_json:
        print_json([asdict(summary) for summary in sets])
        return
    for summary in sets:
        print(printable(changes.describe(summary)))
    if not sets:
        say("no changes are pending")


def _print(text: str) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(text.encode())
        return
    for line in text.split("\n")[:-1]:  # An escape in a file could hide lines from its reviewer.
        shown = "\t".join(map(printable, line.split("\t")))
        click.secho(shown, fg=_COLOURS.get(line[:1]), bold=line.startswith("diff "))
