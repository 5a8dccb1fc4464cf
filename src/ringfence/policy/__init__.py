"""What a sandbox may do, as plain data: one vocabulary for keywords, files and flags."""

from ringfence.policy.fields import Secret
from ringfence.policy.model import Policy, RunLimits, resolve, run_limits, source_file
from ringfence.policy.values import format_size, format_time

__all__ = [
    "Policy",
    "RunLimits",
    "Secret",
    "format_size",
    "format_time",
    "resolve",
    "run_limits",
    "source_file",
]
