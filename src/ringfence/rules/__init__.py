"""Early, clear refusals of commands and imports. These rules are not a security boundary."""

from ringfence.rules.commands import judge_command
from ringfence.rules.imports import IMPORT_GUARD, judge_imports

__all__ = ["IMPORT_GUARD", "judge_command", "judge_imports"]
