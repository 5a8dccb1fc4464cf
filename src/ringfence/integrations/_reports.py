"""Words a `Result` for frameworks that know only text."""

from ringfence.result import Result


def explained(text: str, result: Result) -> str:
    """`text`, then the limit or the denials behind a failure, for a model to act on."""
    lines = [] if result.reason == "exited" else [result.message]
    if not result.ok:
        lines += [f"Denied {each.kind} {each.target}; {each.fix}." for each in result.denials]
    if lines and text and not text.endswith("\n"):
        text += "\n"
    return text + "".join(f"ringfence: {line}\n" for line in lines)
