"""Text files as editors on any system save them: a byte-order mark, UTF-16, CRLF."""

import json

from ringfence.errors import PolicyError


def decode(data: bytes, source: str) -> str:
    """The text of a whole file, with "\\n" ending its lines. `source` names it in errors."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Guessing a code page could turn a hidden path into one that matches nothing.
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise PolicyError(
            f"{source}, line {line}: this is not {error.encoding.upper()} text; "
            "save the file as UTF-8"
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
