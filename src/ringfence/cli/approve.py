"""`ringfence approve`: answers the requests that wait in the queue."""

import os
import time

import click

from ringfence.approval import ask_on_terminal
from ringfence.approval.waiting import Waiting, all_waiting, answer, find, watch
from ringfence.cli.messages import print_json, say

_POLL = 0.25  # Seconds between looks for new requests.
_NONE = "no request is waiting"


@click.command("approve")
@click.argument("id", required=False)
@click.option("--yes", is_flag=True, help="Allow the request with this ID.")
@click.option("--no", is_flag=True, help="Refuse the request with this ID.")
@click.option("--list", "listing", is_flag=True, help="Show the requests and answer none.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON; ask nothing.")
@click.option("--follow", "-f", is_flag=True, help="Keep waiting for more requests.")
def command(
    id: str | None, yes: bool, no: bool, listing: bool, as_json: bool, follow: bool
) -> None:
    """Answer the requests of sandboxes that were given approve=Queue().

    \b
    Examples:
      ringfence approve --follow
      ringfence approve --list
      ringfence approve 3f9c01d2a47b --yes
    """
    if yes + no + listing > 1:
        raise click.UsageError("give only one of --yes, --no and --list")
    if (yes or no) and id is None:
        raise click.UsageError("--yes and --no need a request's ID, which --list shows")
    if follow and (id is not None or listing or as_json):
        raise click.UsageError("--follow asks at the terminal; it takes no ID, --list or --json")
    requests = all_waiting() if id is None else [_named(id)]
    if yes or no:
        _answer(requests[0], yes, as_json)
    elif as_json:
        print_json([waiting.to_dict() for waiting in requests])
    elif not requests and not follow:
        say(_NONE)
    elif listing:
        _print("\n\n".join(map(_describe, requests)))
    else:
        _ask(requests, follow)


def _named(id: str) -> Waiting:
    if waiting := find(id):
        return waiting
    raise _gone(id)


def _gone(id: str) -> click.ClickException:
    return click.ClickException(
        f"{_NONE} as {id!r}: it was answered, or its time or its asker has ended; "
        "see 'ringfence approve --list'"
    )


def _describe(waiting: Waiting) -> str:
    left = max(0, waiting.expires - time.time())
    return f"{waiting.id}  from process {waiting.pid}, {left:.0f} s left\n{waiting.request}"


def _print(text: str) -> None:
    click.echo(text.encode(errors="backslashreplace"))


def _answer(waiting: Waiting, yes: bool, as_json: bool) -> None:
    if not answer(waiting, yes):
        raise _gone(waiting.id)
    if as_json:
        print_json(waiting.to_dict() | {"approved": yes})
    else:
        _print(f"{'allowed' if yes else 'refused'} {waiting.request}")


def _ask(requests: list[Waiting], follow: bool) -> None:
    _check_terminal()
    if follow:
        say("waiting for requests; Ctrl-C ends this")
    while True:
        for waiting in requests:
            _check_terminal()
            with watch(waiting) as ended:
                if ended is None:
                    continue
                if not answer(waiting, ask_on_terminal(waiting.request, withdrawn=ended)):
                    say(f"request {waiting.id} had ended already, so that changed nothing")
        if not follow:
            return
        time.sleep(_POLL)
        requests = all_waiting()


def _check_terminal() -> None:
    """Raise unless this is a terminal's foreground job. Or every request would be refused."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return
    except OSError:
        pass
    raise click.ClickException(
        "there is no terminal to ask at; use --list, then 'ringfence approve ID --yes' or --no"
    )
