"""`ringfence commit`: apply the changes that a run left."""

import click

from ringfence.audit import Recorder
from ringfence.changes import apply, selection, store
from ringfence.changes.edits import listed
from ringfence.cli import changes
from ringfence.cli.audit_log import audit_option, chosen_log
from ringfence.cli.messages import print_json, say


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
        applied = apply.complete(root)
        done = {edit.path for edit in applied} if kept.journal else set()
        # With no paths, to complete a commit is not to widen it.
        chosen = [] if kept.journal and not paths else [e for e in chosen if e.path not in done]
        if chosen:
            apply.commit(store.load(summary), chosen, keep=True)
    done.update(edit.path for edit in chosen)
    committed = listed([*applied, *chosen])
    left = listed(edit for edit in kept.edits if edit.path not in done)
    if recorder and committed:
        details = {"id": summary.id, "workspace": root, "count": len(committed)}
        recorder.event("commit", {**details, "changes": changes.as_data(committed)})
    if as_json:
        outcome = {"committed": changes.as_data(committed), "pending": changes.as_data(left)}
        print_json({"id": summary.id, "workspace": root, **outcome})
        return
    changes.show(f"committed {changes.count(len(committed))}{':' * bool(committed)}", committed)
    if left:
        changes.show(f"still pending in {summary.id}:", left)
    if any(change.protected for change in left):
        say("the host may execute protected files; to apply one: ringfence commit PATH")
    changes.mention_others(summary)
