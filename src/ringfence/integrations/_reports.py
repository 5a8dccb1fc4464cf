"""Words a `Result` for frameworks that know only text and an exit status."""

from ringfence import portable
from ringfence.result import Result


def status(result: Result) -> int:
    """As a shell would give it. A run that hit a limit never gives 0."""
    if result.reason == "exited" and result.exit_code is not None:
        return result.exit_code
    return 128 + (result.signal or portable.SIGKILL)


def explained(text: str, result: Result) -> str:
    """`text`, then the limit or the denials behind a failure, for a model to act on."""
    lines = [] if result.reason == "exited" else [result.message]
    if not result.ok:
        lines += [f"Denied {each.kind} {each.target}; {each.fix}." for each in result.denials]
    if lines and text and not text.endswith("\n"):
        text += "\n"
    return text + "".join(f"ringfence: {line}\n" for line in lines)
