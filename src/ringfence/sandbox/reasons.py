"""The sentence that goes with each reason for a run's end."""

import signal

from ringfence.platform import portable
from ringfence.policy import Policy, RunLimits, format_size, format_time


def explain(
    reason: str, exit_code: int | None, number: int | None, policy: Policy, limits: RunLimits
) -> str:
    match reason:
        case "exited":
            return f"The program exited with status {exit_code}."
        case "signaled":
            hint = ""
            if number == signal.SIGSEGV and policy.stack:
                hint = f"; if it recursed deeply, raise `stack` from {format_size(policy.stack)}"
            return f"The program was ended by {portable.signal_name(number or 0)}{hint}."
        case "timeout":
            return _over(f"ran for more than {format_time(limits.timeout or 0)}", "timeout")
        case "cpu":
            return _over(f"used more than {format_time(limits.cpu_time or 0)} of CPU", "cpu_time")
        case "memory" if policy.memory is None:
            return "The host ran out of memory and killed the program; free some, or set `memory`."
        case "memory":
            return _over(f"needed more than {format_size(policy.memory or 0)} of memory", "memory")
        case "processes":
            return _over(f"needed more than {policy.processes} processes and threads", "processes")
        case "disk":
            return _over(f"needed more than {format_size(policy.disk or 0)} of disk space", "disk")
        case "output":
            return (
                f"The program wrote more than {format_size(limits.output or 0)} of output; "
                'raise `output`, or set overflow="truncate" to keep the start and the end.'
            )
        case "lifetime":
            lifetime = format_time(policy.lifetime or 0)
            return f"The sandbox reached its lifetime of {lifetime}; raise `lifetime` for longer."
    return "The run was cancelled."


def _over(what: str, field: str) -> str:
    return f"The program {what}; raise `{field}` to allow more."
