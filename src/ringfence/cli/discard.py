"""`ringfence discard`: drop the changes that a run left."""

import click

from ringfence.cli import changes
from ringfence.cli.messages import print_json, say
from ringfence.errors import PolicyError
from ringfence.workspace import apply, store


@click.command("discard")
@click.option("--all", "every", is_flag=True, help="Drop every set of this folder.")
@changes.set_options
@click.argument("set_id", required=False, metavar="[ID]")
def command(set_id: str | None, every: bool, workspace: str | None, as_json: bool) -> None:
    """Drop the changes that the latest run left in this folder.

    \b
    Examples:
      ringfence discard
      ringfence discard 3fa9c1d2
      ringfence discard --all
    """
    if set_id and every:
        raise click.UsageError("give an id or --all, not both")
    summary, paths = changes.pick((set_id,) if set_id else (), workspace)
    if paths:
        raise PolicyError(f"no pending set has the id {set_id!r}; see `ringfence diff --list`")
    sets = changes.sets_of(workspace) if every else [summary] if summary else []
    if not set_id and (cut := next((each for each in sets if each.interrupted), None)):
        raise PolicyError(
            "a commit here was interrupted; complete it with `ringfence commit`, or leave it half "
            f"applied with `ringfence discard {cut.id}`"
        )
    for each in sets:
        with store.locked(each.workspace):
            if each.interrupted:
                apply.abandon(store.load(each))
            store.discard(each)
    if as_json:
        print_json({"discarded": [each.as_data() for each in sets]})
    elif summary is None:
        say(str(changes.nothing_pending(workspace)))
    else:
        for each in sets:
            say(f"discarded {changes.describe(each)}")
        changes.mention_others(summary)
