"""The ways in which programs write a value out."""

import base64
import json
import re
from urllib.parse import quote_from_bytes

_SHORTEST = 4  # An encoding shorter than this turns up everywhere by chance.
# What is left unescaped by Python, JavaScript (two ways), Go's paths, and HTML forms.
_URL_SAFE = ("", "/", "!*'()", "!*'();/?:@&=+$,#", "$&+=:@", "*")
_URL_ESCAPE = re.compile(r"%[0-9A-F]{2}")
_URL_ALPHABET = bytes.maketrans(b"+/", b"-_")


def inline(value: bytes) -> set[bytes]:
    """The value as it is, as a terminal shows it, and escaped for URLs and JSON."""
    urls = {quote_from_bytes(value, safe) for safe in _URL_SAFE}
    urls |= {url.replace("~", "%7E") for url in urls}
    urls |= {url.replace("%20", "+") for url in urls}
    urls.add("%" + value.hex("%").upper())
    urls |= {_URL_ESCAPE.sub(lambda escape: escape[0].lower(), url) for url in urls}
    quoted = json.dumps(value.decode(errors="surrogateescape"))[1:-1]
    # In a URL, the padding and two of the letters of base64 are escaped in turn.
    urls.add(quote_from_bytes(base64.b64encode(value), ""))
    texts = (*urls, quoted, quoted.replace("/", "\\/"))
    return {value, value.replace(b"\n", b"\r\n"), *(text.encode() for text in texts)}


def wrappable(value: bytes) -> set[bytes]:
    """The value in base64 and hex, which programs break into lines."""
    found = {base64.b64encode(value)}
    for offset in range(3):
        # Inside longer data, the characters at each end depend on the neighbouring bytes too.
        encoded = base64.b64encode(bytes(offset) + value)
        found.add(encoded[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6])
    found |= {spelling.translate(_URL_ALPHABET) for spelling in found}
    found |= {value.hex().encode(), value.hex().upper().encode()}
    return {spelling for spelling in found if len(spelling) >= _SHORTEST}
