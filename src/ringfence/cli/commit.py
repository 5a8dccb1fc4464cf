"""`ringfence commit`: apply the changes that a run left."""

import click

from ringfence.audit import Recorder
from ringfence.cli import changes
from ringfence.cli.flags import audit_option, chosen_log
from ringfence.cli.messages import print_json
from ringfence.workspace import apply, dependents, readonly, refs, report, selection, store
from ringfence.workspace.edits import Edit, listed
from ringfence.workspace.pending import PendingSet


@click.command("commit")
@changes.set_options
@audit_option
@click.argument("words", nargs=-1, metavar="[ID] [PATH]...")
def command(
    words: tuple[str, ...], workspace: str | None, as_json: bool, audit: str | None
) -> None:
    """Apply the changes that the latest run left in this folder, or those at some paths.

    If you have edited one of those files meanwhile, nothing is applied. Files that the host may
    execute are applied only by name. This also completes a commit that was interrupted.

    \b
    Examples:
      ringfence commit
      ringfence commit src README.md
      ringfence commit 3fa9c1d2
    """
    summary, paths = changes.pick(words, workspace)
    if summary is None:
        raise changes.nothing_pending(workspace)
    root = summary.workspace
    named = selection.relative(paths, root)
    recorder = Recorder(log) if (log := chosen_log(audit)) else None
    if recorder:
        recorder.ready()
    with store.locked(root):
        kept = store.load(summary)
        chosen = selection.choose(kept.edits, named, kept.protected_folders)
        if not paths and not kept.journal:
            chosen = _without_blocked(kept, chosen)
        found = _describe(kept, chosen if paths or not kept.journal else [])
        applied = apply.complete(root)
        done = {edit.path for edit in applied} if kept.journal else set()
        # With no paths, only complete the interrupted commit, and add nothing to it.
        chosen = [] if kept.journal and not paths else [e for e in chosen if e.path not in done]
        if chosen:
            apply.commit(store.load(summary), chosen, keep=True)
    done.update(edit.path for edit in chosen if not edit.is_part)
    committed = listed([*applied, *chosen])
    found.left_out = {path: why for path, why in found.left_out.items() if path not in done}
    left = listed(edit for edit in kept.edits if edit.path not in done)
    if recorder and committed:
        details = {"id": summary.id, "workspace": root, "count": len(committed)}
        recorder.event("commit", {**details, "changes": changes.as_data(committed)})
    if as_json:
        outcome = {"committed": changes.as_data(committed), "pending": changes.as_data(left)}
        print_json({"id": summary.id, "workspace": root, **outcome, **found.as_data()})
        return
    heading = f"committed {changes.count(len(committed))}{':' * bool(committed)}"
    changes.show(heading, found, committed)
    changes.show_refs(found, applied=True)
    changes.show_left_out(found)
    if left:
        changes.show(f"still pending in {summary.id}:", found, left)
        changes.show_holds(found, left, summary)
    changes.mention_others(summary)


def _without_blocked(kept: PendingSet, chosen: list[Edit]) -> list[Edit]:
    """Leave out the edits that the host can't write, and those that depend on them."""
    with kept.open_host() as host:
        if not (blocked := readonly.blocked(host, chosen)):
            return chosen
        rest = dependents.withhold(kept.edits, blocked, None, host)
    kept.left_out |= blocked
    chosen = selection.choose(rest, None, kept.protected_folders)
    return [edit for edit in chosen if edit.path not in blocked]


def _describe(kept: PendingSet, chosen: list[Edit]) -> report.Report:
    """Report on the whole set, and on the refs that this commit moves while their old ids exist."""
    if not kept.has_copies:
        return report.Report(listed(kept.edits), left_out=kept.left_out)
    paths = {*kept.journal, *(edit.path for edit in chosen)}
    with store.sides(kept) as sides:
        found = report.describe(sides)
        found.refs = refs.changed([e for e in kept.edits if e.path in paths], sides.host, kept.read)
    return found
