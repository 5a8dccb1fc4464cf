"""The workspace as a transaction: list a sandbox's changes, show them, keep them, apply them."""

from typing import TYPE_CHECKING

__all__ = ["Transaction"]

if TYPE_CHECKING:
    from ringfence.workspace.transaction import Transaction
else:

    def __getattr__(name: str) -> object:
        """Loads on first use: a run that changes nothing needs at most `quota`."""
        if name != "Transaction":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ringfence.workspace.transaction import Transaction

        return Transaction
