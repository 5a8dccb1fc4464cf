"""The workspace as a transaction: lists, shows, stores and applies a sandbox's changes.

All of it runs in the caller's process. A review goes through `layer` (what the sandbox wrote),
`compare` (how that differs from the host's folder), `transaction` (which edits are protected),
`staging` (copies that the sandbox can't change) and `apply` (the journalled commit). `pending`
and `store` keep changes after their sandbox has ended.

A *protected* edit is committed only if the user names its path. A path that is *left out* can't
be brought out of the sandbox at all, and is reported with the reason.
"""

from typing import TYPE_CHECKING

__all__ = ["Transaction"]

if TYPE_CHECKING:
    from ringfence.workspace.transaction import Transaction
else:

    def __getattr__(name: str) -> object:
        """Imports `Transaction` on first use, since a run that changes nothing never needs it."""
        if name != "Transaction":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ringfence.workspace.transaction import Transaction

        return Transaction
