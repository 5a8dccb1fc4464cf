"""Text files as editors on any system save them: a byte-order mark, UTF-16, CRLF."""

import codecs
import json

from ringfence.errors import PolicyError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def detect_encoding(head: bytes) -> tuple[str, int]:
    """From a file's first four bytes: its encoding, and the length of its byte-order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    # Our formats start with an ASCII character, which in UTF-16 has one zero byte.
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le", 0
    return "utf-8", 0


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
