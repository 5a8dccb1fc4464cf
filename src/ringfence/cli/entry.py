"""Imports only the command that was named, runs it, and turns any failure into a message."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from ringfence import __version__, notices
from ringfence.cli.messages import say
from ringfence.errors import RingfenceError
from ringfence.platform import command_line
from ringfence.status import OWN_ERROR, signal_status

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# With the summaries here, neither --help nor one command pays for importing the others.
COMMANDS = {
    "run": "Run a command in a fresh sandbox.",
    "shell": "Open an interactive shell in a sandbox.",
    "diff": "Show the changes that a run left.",
    "commit": "Apply those changes to the real folder.",
    "discard": "Drop those changes.",
    "batch": "Run a file of jobs, each in its own sandbox.",
    "mcp": "Offer sandboxes to a model's client, over MCP.",
    "serve": "Host sandboxes for E2B's SDKs.",
    "policy": "Show the effective policy and the plan it becomes.",
    "audit": "Show, verify or replay what the audit log has recorded.",
    "approve": "Answer the requests that sandboxes have queued.",
    "image": "Import, pull, list or remove the images that sandboxes run.",
    "doctor": "Show what this host can enforce, and how to fix the rest.",
    "verify": "Try to break out of a sandbox on this host.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS and not command_line.has_command(cmd_name):
            return click.Command(
                cmd_name,
                context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
                callback=lambda: command_line.refuse_command(cmd_name),
                help=f"{COMMANDS[cmd_name]} {command_line.MISSING_COMMAND_NOTE}",
            )
        if cmd_name in COMMANDS:
            command: click.Command = import_module(f"ringfence.cli.{cmd_name}").command
            if ctx.resilient_parsing:
                from ringfence.cli.completion import add_completions

                add_completions(command)
            return command
        if ctx.resilient_parsing:  # Shell completion asks about half-typed names.
            return None
        from ringfence.policy.kinds import quote, suggest

        ctx.fail(f"unknown command {quote(cmd_name)}; {suggest(cmd_name, COMMANDS)}")

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from ringfence.cli.completion import offered

        return offered(COMMANDS, incomplete) + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)
@click.version_option(__version__, message="ringfence %(version)s")
@click.pass_context
def group(ctx: click.Context) -> None:
    """Run untrusted programs in a sandbox.

    \b
    Examples:
      ringfence run -- python3 script.py
      ringfence run --preset dev -- make test
      ringfence doctor

    \b
    For completion with Tab, put your shell's line in its start-up file:
      eval "$(_RINGFENCE_COMPLETE=bash_source ringfence)"
      eval "$(_RINGFENCE_COMPLETE=zsh_source ringfence)"
      _RINGFENCE_COMPLETE=fish_source ringfence | source
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def dispatch() -> int:
    """Run the command, and return the exit status."""
    if sys.stderr.isatty():
        notices.listeners.append(say)
    try:
        status = group.main(prog_name="ringfence", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        status = signal_status("SIGINT")
    except BrokenPipeError:
        status = signal_status("SIGPIPE")
    except Exception as error:
        say(_explain(error))
        status = OWN_ERROR
    try:
        sys.stdout.flush()
    except OSError:
        # Python would flush again at exit, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return status if isinstance(status, int) else 0


def _explain(error: Exception) -> str:
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{error.format_message()} (see '{error.ctx.command_path} --help')"
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, (RingfenceError, OSError)):
        return " ".join(line.strip() for line in str(error).splitlines())
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"internal error ({type(error).__name__}: {error}, at {place}); please report it"
