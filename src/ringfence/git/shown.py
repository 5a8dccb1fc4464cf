"""The versions of git's files that a sandbox is shown in place of the host's."""

from typing import NamedTuple

from ringfence.git import config, index

CONFIG, INDEX, LOG = "config", "index", "log"
CONFIG_NAMES = ("config", "config.worktree")


class ShownFile(NamedTuple):
    path: str  # the real one, on the host
    kind: str
    data: bytes
    mode: int
    mtime_ns: int  # Git compares an index's with those of its entries.
    ctime_ns: int
    skipped: tuple[bytes, ...]  # for an index, the hidden paths from the top of its checkout

    def __repr__(self) -> str:
        """Kept short, since it is part of a blueprint's cache key and an index may be large."""
        return f"ShownFile{self.path, hash(self.data), *self[3:]}"


def as_shown(kind: str, data: bytes, skipped: tuple[bytes, ...] = ()) -> bytes:
    """What a sandbox may see of a config, an index or a log. It never raises for the contents."""
    if kind == CONFIG:
        return config.mask(data)
    if kind == LOG:
        lines = data.split(b"\n") if b"://" in data else [data]
        return b"\n".join(config.mask_text(line) if b"://" in line else line for line in lines)
    try:
        return index.skip(data, skipped)
    except ValueError:
        return data


def unmasked_log(data: bytes, host: bytes) -> bytes:
    """A log that was shown masked and then added to, with the host's own lines put back."""
    own: dict[bytes, bytes] = {}
    for line in host.split(b"\n"):
        own.setdefault(as_shown(LOG, line), line)
    return b"\n".join(own.get(line, line) for line in data.split(b"\n"))
