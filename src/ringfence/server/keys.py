"""The keys that a server accepts, and their quotas."""

from __future__ import annotations

import hashlib
import hmac
import os
import re
import secrets
import stat
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ringfence import state
from ringfence.errors import PolicyError
from ringfence.policy.kinds import SWITCH, parse_size, parse_time
from ringfence.policy.text import decode

VARIABLE = "RINGFENCE_API_KEY"
VERSION = 1
_MAX_FILE = 1 << 20
_SECRET = re.compile(r"[!-~]{16,256}")
_NAME = re.compile(r"\w[\w.@-]{0,63}")
_WORD = re.compile(r"""\w+=(?:"[^"]*"|'[^']*')(?!\S)|\S+""")
_VERSION = re.compile(r"""(?i)version=["']?([0-9]{1,9})["']?""")
_LINE = "write each line as `NAME KEY`, then any quotas such as `sandboxes=10`"
_MAKE = "make one with `echo e2b_$(openssl rand -hex 20)`"


class Key(NamedTuple):
    """A key's name and quotas. The secret itself is not stored here."""

    name: str
    sandboxes: int = 256
    """Running at once."""
    snapshots: int = 64
    """Stored at once, paused sandboxes included."""
    storage: int = 10 << 30
    """The bytes that snapshots and paused sandboxes may take."""
    lifetime: float = 24 * 3600
    """The seconds that a sandbox may run without a pause."""
    metrics: bool = False
    """Whether it may read the server's metrics, which count every key's sandboxes."""


class Keys:
    def __init__(self, by_secret: Mapping[str, Key], path: str | None = None) -> None:
        self._known = [(_digest(secret), key) for secret, key in by_secret.items()]
        self.by_name = {key.name: key for key in by_secret.values()}
        self.path = path
        """The file that the keys came from, which no sandbox may read."""

    def check(self, presented: str | None) -> Key | None:
        """The key with this secret, found in constant time."""
        digest, found = _digest(presented or ""), None
        for known, key in self._known:
            if hmac.compare_digest(known, digest):
                found = key
        return found


def load(path: str | None, announce: Callable[[str], object]) -> Keys:
    """Load the keys from the file at `path` and from `VARIABLE`, or else the stored default key.

    If the default key has to be generated, `announce` gets a message that shows it.
    """
    path = path and os.path.expanduser(path)
    found = _parse(path) if path is not None else {}
    if (given := os.environ.get(VARIABLE)) is not None:
        found.setdefault(_checked(given.strip(), VARIABLE), _key_of_variable(found))
    if not found:
        path = os.path.join(state.state_folder("server"), "keys")
        if made := _make(path):
            announce(f"made the key {made} and stored it in {path}; it is shown only this once")
        found = _parse(path)
    return Keys(found, path and os.path.realpath(path))


def _key_of_variable(found: Mapping[str, Key]) -> Key:
    named = (key for key in found.values() if key.name == "default")
    return next(named, Key("default", metrics=True))


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _checked(secret: str, where: str) -> str:
    if not _SECRET.fullmatch(secret):
        raise PolicyError(f"{where}: a key is 16 to 256 ASCII characters with no space; {_MAKE}")
    return secret


def _make(path: str) -> str | None:
    """Generate the default key, unless it exists. Of two servers that race, one key wins."""
    if os.path.exists(path):
        return None
    secret = f"e2b_{secrets.token_hex(20)}"  # Older SDKs insist on this form.
    draft = f"{path}.{os.getpid()}"
    with open(draft, "w", opener=lambda name, how: os.open(name, how, 0o600)) as file:
        file.write(f"default {secret} metrics=yes\n")
        file.flush()
        os.fsync(file.fileno())
    try:
        os.link(draft, path)
    except FileExistsError:
        return None
    finally:
        os.unlink(draft)
    return secret


def _parse(path: str) -> dict[str, Key]:
    """Keys by their secrets. No error quotes the file, since any word might be a misplaced key."""
    found: dict[str, Key] = {}
    named: dict[str, Key] = {}
    for where, words in _lines(path):
        if len(words) == 1 and (version := _VERSION.fullmatch(words[0])):
            if int(version[1]) != VERSION:
                raise PolicyError(
                    f"{where}: this ringfence reads only version {VERSION}; upgrade ringfence"
                )
            continue
        if len(words) < 2 or not _NAME.fullmatch(words[0]):
            raise PolicyError(f"{where}: {_LINE}")
        name, secret, *quotas = words
        if name.startswith("e2b_"):
            raise PolicyError(f"{where}: the name, which is logged, looks like a key; {_LINE}")
        if _checked(secret, where) in found:
            raise PolicyError(f"{where}: an earlier line has the same key; {_MAKE}")
        key = _with_quotas(Key(name), quotas, where)
        if named.setdefault(name, key) != key and quotas:
            raise PolicyError(f"{where}: an earlier line gives this name other quotas; keep one")
        found[secret] = named[name]
    if not found:
        raise PolicyError(f"{path} holds no key; {_LINE}")
    return found


def _with_quotas(key: Key, quotas: list[str], where: str) -> Key:
    parsers: dict[str, Callable[[str], Any]] = {
        "storage": parse_size,
        "lifetime": parse_time,
        "metrics": lambda text: SWITCH.parse(text, ""),
    }
    if len({quota.partition("=")[0].lower() for quota in quotas}) < len(quotas):
        raise PolicyError(f"{where}: give the quotas once each")
    for quota in quotas:
        field, _, text = quota.lower().partition("=")
        text = text.strip("\"'")
        try:
            if field in ("sandboxes", "snapshots") and text.isdecimal():
                value: Any = int(text)
            else:
                value = parsers[field](text)
        except (KeyError, ValueError):
            raise PolicyError(
                f"{where}: write quotas like sandboxes=10 snapshots=5 storage=2GiB lifetime=1h "
                "metrics=yes"
            ) from None
        key = key._replace(**{field: value})
    return key


def _lines(path: str) -> Iterator[tuple[str, list[str]]]:
    try:
        with open(path, "rb") as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE + 1)
    except OSError as error:
        raise PolicyError(f"can't read the keys in {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE:
        raise PolicyError(f"{path} is over 1 MiB, too large for a file of keys")
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise PolicyError(f"{path} is open to every user of this host; run `chmod o= {path}`")
    text = unicodedata.normalize("NFC", decode(data, path))
    for number, line in enumerate(text.split("\n"), 1):
        line = " ".join(re.sub(r"(^|\s)#.*", "", line).split()).replace(" = ", "=")
        if words := [word.strip("\"'") for word in _WORD.findall(line)]:
            yield f"{path}, line {number}", words
