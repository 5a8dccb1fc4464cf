"""Git's config: whatever a sandbox writes, only harmless settings reach the host's file."""

import contextlib

from ringfence.git import config

_TOKEN = b"hunter2hunter2"
_HOST = b'[core]\n\tbare = false\n[remote "a"]\n\turl = https://me:%s@example.com/a\n' % _TOKEN


def seeds() -> list[bytes]:
    shown = config.mask(_HOST)
    return [shown, shown + b'[alias] x = "!evil" ; why\n[user]\n\tname = a\\\n b\n']


def check(data: bytes) -> None:
    config.mask(data)  # It never raises.
    merged = None
    with contextlib.suppress(ValueError):
        merged = config.merge(config.mask(_HOST), data, _HOST, folder="/w/.git", tree="/w")
    if merged is None:
        return
    for key, value in set(config.parse(merged.safe)) - set(config.parse(_HOST)):
        assert key not in (b"core.fsmonitor", b"core.hookspath", b"include.path")
        assert not (key.startswith(b"alias.") and (value or b"").lstrip().startswith(b"!"))
    assert _TOKEN in data or _TOKEN not in config.mask(merged.whole)
