"""`ringfence audit`: read, check and replay the audit log."""

import click

from ringfence.cli import audit_replay, audit_show, audit_verify


@click.group("audit", invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Show, verify or replay what the audit log has recorded.

    \b
    Examples:
      ringfence audit show --since 1h
      ringfence audit verify
      ringfence audit replay
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


for module in (audit_show, audit_verify, audit_replay):
    command.add_command(module.command)
