"""What people write: its usual spelling, and the pieces of a message about a wrong policy."""

from collections.abc import Iterable

from ringfence.errors import printable


def spell(word: str) -> str:
    """A key or a choice as our tables spell it, whatever its case and dashes."""
    return word.strip().lower().replace("-", "_")


def quote(value: object) -> str:
    """Show what the user wrote: short, on one line, and safe for a terminal."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"  # Python refuses to print the very largest.
    text = f'"{value}"' if isinstance(value, str) else repr(value)
    if len(text) > 300:
        text = f"{text[:200]}…{text[-80:]}"
    return printable(text)


def suggest(wrong: object, known: Iterable[str]) -> str:
    """The nearest of the known words as a question, or all of them if none is near."""
    from difflib import get_close_matches

    words = list(known)
    near = get_close_matches(wrong.lower(), words, 1, 0.66) if isinstance(wrong, str) else []
    return f'did you mean "{near[0]}"?' if near else f"use one of: {', '.join(words)}"
