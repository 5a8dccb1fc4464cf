"""Which audit log the commands write and read."""

import os

import click

from ringfence.errors import PolicyError
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS

audit_option = click.option(
    "--audit",
    metavar=FIELDS["audit"].kind.metavar,
    help="The audit log. [default: that of $RINGFENCE_POLICY, or the one in the state folder]",
)


def audited(policy: Policy) -> Policy:
    """The policy with the default log, unless it names one or none. Windows has no log."""
    if portable.WINDOWS:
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
