"""`ringfence diff`: the changes that a run left, as a patch."""

import sys

import click

from ringfence.cli import changes
from ringfence.cli.messages import print_json, printable, say
from ringfence.workspace import patch, report, selection, store
from ringfence.workspace.pending import Summary
from ringfence.workspace.report import Report

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_WIDEST_COLUMN = 60


@click.command("diff")
@click.option("--stat", is_flag=True, help="Count each file's changed lines; print no patch.")
@click.option("--ignored", is_flag=True, help="Include the new files that your git ignores.")
@click.option("--list", "list_sets", is_flag=True, help="List the pending sets of every folder.")
@changes.set_options
@click.argument("words", nargs=-1, metavar="[ID] [PATH]...")
def command(
    words: tuple[str, ...],
    stat: bool,
    ignored: bool,
    list_sets: bool,
    workspace: str | None,
    as_json: bool,
) -> None:
    """Show the changes that the latest run left in this folder, as a patch for `git apply`.

    \b
    Examples:
      ringfence diff
      ringfence diff --stat
      ringfence diff src README.md
      ringfence diff --list
      ringfence diff 3fa9c1d2 --json
    """
    if list_sets:
        _list(workspace, as_json)
        return
    summary, paths = changes.pick(words, workspace)
    found, text, counts = Report(), "", list[patch.Count]()
    if summary is None:
        say(str(changes.nothing_pending(workspace)))
    else:
        with store.locked(summary.workspace), store.sides(store.load(summary)) as sides:
            named = selection.relative(paths, summary.workspace)
            found = report.describe(sides, selection.beneath(sides.edits, named))
            if stat:
                shown = report.shown(sides, found, ignored)
                counts = patch.count(shown, sides.host, sides.read_new)
            else:
                text = report.diff(sides, found, ignored)
    if as_json:
        heading = {"id": summary and summary.id, "workspace": summary and summary.workspace}
        body = {"stat": [each._asdict() for each in counts]} if stat else {"diff": text}
        listing = {"changes": changes.as_data(found.changes), **found.as_data()}
        print_json({**heading, **listing, **body})
    elif summary and stat:
        _print_stat(found, counts)
        _mention_holds(found, summary)
    elif summary:
        _print(text)
        _mention_rest(found, ignored)
        _mention_holds(found, summary)


def _print_stat(found: Report, counts: list[patch.Count]) -> None:
    counted = {each.path for each in counts}
    width = min(max((len(printable(path)) for path in counted), default=0), _WIDEST_COLUMN)
    lines = []
    for path, added, removed in counts:
        amount = "binary" if added is None else f"+{added} -{removed}"
        lines.append(f" {printable(path):{width}} | {amount}")
    added = sum(each.added or 0 for each in counts)
    removed = sum(each.removed or 0 for each in counts)
    lines.append(
        f" {changes.count(len(counts), 'file')} changed, "
        f"{changes.count(added, 'insertion')}(+), {changes.count(removed, 'deletion')}(-)"
    )
    rest = found.lines(change for change in found.changes if change.path not in counted)
    lines += (f" {line}" for line in (*rest, *found.ref_lines()))
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
    sys.stdout.flush()


def _mention_rest(found: Report, with_ignored: bool) -> None:
    """Name what a commit would apply although the patch lacks it."""
    if in_git := [change for change in found.changes if patch.is_unpatchable(change.path)]:
        changes.show("not in the patch, since they are under .git:", found, in_git)
    if found.ignored and not with_ignored:
        unseen = [change for change in found.changes if change.path in found.ignored]
        changes.show("committed too, but in the patch only with --ignored:", found, unseen)
    changes.show_refs(found, applied=False)


def _mention_holds(found: Report, summary: Summary) -> None:
    changes.show_left_out(found)
    if protected := [change for change in found.changes if change.protected]:
        changes.show("a plain commit leaves these pending:", found, protected)
        changes.show_holds(found, protected, summary)
    changes.mention_others(summary)


def _list(workspace: str | None, as_json: bool) -> None:
    changes.follow_moves(workspace)
    sets = changes.sets_of(workspace) if workspace else store.summaries()
    if as_json:
        print_json([summary.as_data() for summary in sets])
        return
    for summary in sets:
        print(printable(changes.describe(summary)))
    if not sets:
        say("no changes are pending")


def _print(text: str) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()  # Our notes follow it, where both streams go to one place.
        return
    for line in text.split("\n")[:-1]:  # An escape in a file could hide lines from its reviewer.
        shown = "\t".join(map(printable, line.split("\t")))
        click.secho(shown, fg=_COLOURS.get(line[:1]), bold=line.startswith("diff "))
