"""Request rules: however a server reads a path that passed, it is allowed and not denied."""

import posixpath
import re
from urllib.parse import unquote

from ringfence.network import rules

_RULES = rules.Rules(["GET example.com/v1/*"], ["example.com/v1/admin/*"], {})
_LENIENCIES = (
    unquote,
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(";[^/]*", "", path),
    lambda path: path.partition("\0")[0],
    posixpath.normpath,
)


def seeds() -> list[bytes]:
    return (
        b"/v1/a /v1/admin/a /v1/%2e%2e/a /v1/a;b/..;/c /v1\\a /v1//ADMIN/%252e /v1/;/a%00".split()
    )


def check(data: bytes) -> None:
    path = data.decode("latin-1")
    try:
        _RULES.check_request("example.com", 443, "GET", path)
    except rules.Refused:
        return
    readings = {path}
    for _ in range(4):
        readings |= {lenient(each) for each in readings for lenient in _LENIENCIES}
    for reading in readings:
        plain = posixpath.normpath(unquote(reading)).lower()
        assert f"{plain}/".startswith("/v1/") and not f"{plain}/".startswith("/v1/admin/")
