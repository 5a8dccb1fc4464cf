"""The flags that several commands share: one for each policy field, the audit log's, and TLS."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from ringfence.errors import PolicyError
from ringfence.platform import command_line
from ringfence.policy import Policy, kinds, load_over_preset
from ringfence.policy.fields import FIELDS, PRESETS, Field

_TLS_FLAGS = {
    "--tls-cert": "Serve HTTPS with this certificate chain, in PEM.",
    "--tls-key": "Its key, unless that is in the same file.",
    "--tls-client-ca": "Require client certificates from this CA.",
}
_FILE = click.Path(exists=True, dir_okay=False)

audit_option = click.option(
    "--audit",
    metavar=FIELDS["audit"].kind.metavar,
    help="The audit log. [default: that of $RINGFENCE_POLICY, or the one in the state folder]",
)


def policy_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add --policy, --preset and a flag per field; the callback gets one `policy` for them all."""

    @functools.wraps(callback)
    def with_policy(*args: Any, policy_file: str | None, preset: str | None, **given: Any) -> Any:
        flags = {name: value for name in FIELDS if (value := given.pop(name)) not in (None, ())}
        if policy_file is not None:
            base = load_over_preset(policy_file, preset)
        else:
            base = Policy() if preset is None else Policy.preset(preset)
        return callback(*args, policy=base.merge(**flags), **given)

    options = [
        click.option(
            "--policy",
            "policy_file",
            type=click.Path(readable=False),
            metavar="FILE",
            envvar="RINGFENCE_POLICY",
            help="A policy in TOML or JSON; flags go on top of it. [default: $RINGFENCE_POLICY]",
        ),
        click.option("--preset", metavar="NAME", help=f"Start from: {', '.join(PRESETS)}."),
        *(_flag(name, field) for name, field in FIELDS.items()),
    ]
    decorated: Callable[..., Any] = with_policy
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def _flag(name: str, field: Field) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    flag = name.replace("_", "-")
    if field.kind.combine:
        note = "[repeatable]"
    else:
        note = "" if field.default is None else f"[default: {field.show(field.default)}]"
    text = f"{field.help} {note}"
    if field.kind is kinds.SWITCH:
        return click.option(f"--{flag}/--no-{flag}", name, default=None, help=text)
    many = field.kind.combine is not None
    return click.option(f"--{flag}", name, metavar=field.kind.metavar, multiple=many, help=text)


class PolicyCommand(click.Command):
    """A command whose --help lists the policy's flags by group, after its own."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                field = FIELDS.get(parameter.name or "")
                sections.setdefault(field.group if field else "Options", []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def in_current_folder(policy: Policy) -> Policy:
    """The policy with the current folder as its workspace, unless it names one or none."""
    if "workspace" in policy.named:
        return policy
    fix = "change to a project's folder, or pass --workspace none"
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise PolicyError(f"the current folder no longer exists; {fix}") from None
    home = os.path.realpath(os.path.expanduser("~"))
    if os.path.join(home, "").startswith(os.path.join(folder, "")):
        what = "is your home folder" if folder == home else "holds your home folder"
        raise PolicyError(
            f"the current folder, {folder}, {what}, and the sandbox would see all of it; "
            f"{fix} (or --workspace . if you mean it)"
        )
    if not command_line.HAS_OVERLAY and "workspace_mode" not in policy.named:
        policy = policy.replace(workspace_mode="read")
    return policy.replace(workspace=folder)


def audited(policy: Policy) -> Policy:
    """The policy with the default audit log, unless it sets `audit` or the system has no log."""
    if not command_line.HAS_AUDIT_LOG:
        return policy
    return policy if "audit" in policy.named else policy.replace(audit="default")


def chosen_log(given: str | None) -> str | None:
    """The `audit` value for a command that takes no policy: what `run` would use."""
    if given is not None:
        return Policy(audit=given).audit
    file = os.environ.get("RINGFENCE_POLICY")
    return audited(Policy.load(file) if file else Policy()).audit


def log_to_read(file: str | None, flag: str | None) -> str:
    from ringfence.audit import locate

    if file is not None and flag is not None:
        raise click.UsageError("name the log once, as FILE or with --audit")
    where = chosen_log(flag if file is None else file)
    if where is None:
        raise PolicyError("`audit` is none, so there is no log to read; name the file")
    return locate(where)


def tls_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    for flag, text in reversed(_TLS_FLAGS.items()):
        callback = click.option(flag, type=_FILE, help=text)(callback)
    return callback


def check_tls(given: Mapping[str, object]) -> None:
    if (given["tls_key"] or given["tls_client_ca"]) and not given["tls_cert"]:
        raise click.UsageError("--tls-key and --tls-client-ca need --tls-cert")
