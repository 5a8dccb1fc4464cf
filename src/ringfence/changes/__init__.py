"""The workspace as a transaction: list a sandbox's changes, show them, keep them, apply them."""

from ringfence.changes.transaction import Transaction

__all__ = ["Transaction"]
