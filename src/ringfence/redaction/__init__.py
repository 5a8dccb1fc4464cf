"""Masks secrets in output, wherever it happens to be split."""

from ringfence.redaction.redactor import Redactor
from ringfence.redaction.stream import Stream

__all__ = ["Redactor", "Stream"]
