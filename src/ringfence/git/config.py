"""Git's config files: parsing, masking credentials, and merging a sandbox's edits into the host's.

Everything is bytes, and input that git would refuse, or that is too large, raises ValueError.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Optional

from ringfence.git.settings import is_harmless, is_listed, is_plain_name, takes_url

__all__ = [
    "MASK",
    "MAX_SIZE",
    "Merged",
    "is_harmless",
    "mask",
    "mask_text",
    "merge",
    "parse",
    "without",
]

MASK = b"***"
MAX_SIZE = 1 << 20
_MAX_ITEMS = 20_000
_MAX_RENAMES = 100
_BOM = b"\xef\xbb\xbf"

# Patterns are compiled on first use, since most processes that import this never need them.
_ITEM = (
    rb"(?s)[ \t\r\n]+|(?P<comment>[#;][^\n]*)"
    rb'|\[(?P<section>[A-Za-z0-9.-]*)(?:[ \t\r]+"(?P<subsection>(?:[^\n"\\]|\\[^\n])*)")?\]'
    rb"|(?P<name>[A-Za-z][A-Za-z0-9-]*)[ \t]*(?:(?=\r?\n|\Z)|="
    rb'(?P<value>(?:[^\n"\\#;]|\\(?:\r\n|.|\Z)|"(?:[^\n"\\]|\\(?:\r\n|.))*")*)(?![^\n#;]))'
)
_PIECE = rb'(?s)\\(?:\r\n|.|\Z)|"|[ \t\r]+|[^\\" \t\r]+'
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"b": b"\b", b"\\": b"\\", b'"': b'"'}

_SECRET_WORD = rb"(?:token|pass(?:word|wd|phrase)?|secret|(?:api|access|private)[_-]?key|auth|pat)"
_SECRET_NAME = (
    rb"(?!askpass)(?:.*(?:token|pass(?:word|wd|phrase)?|secret|(?:api|access|private)-?key)"
    rb"|.*-(?:pat|key)|o?auth|authorization|pat|key|pwd|cookie)"
)
_SECRETS = (
    # The user of an http URL is often the token. An ssh URL's is only a name.
    rb"(?i)((?<!ssh)://)(?:[^\s/]{1,4096}|[^\s/:@]{1,256}:(?!\d*/)[^\s@]{1,512})(?=@)",
    rb"(?i)(ssh://)[^\s/:@]{0,256}:[^\s/]{1,4096}(?=@)",
    rb"(?i)((?:(?<![a-z])|(?<=access)|(?<=auth))"
    + _SECRET_WORD
    + rb"=[\"']?)[^\s\"'&;$][^\s\"'&;]*",
    rb"(?i)((?:authorization|private-token|api-key|cookie): *)[^\s\"'$][^\"'\r\n]*",
    rb"()\b(?:gh[pousr]_|github_pat_|gl[a-z]{2,4}-|hf_|xox[a-z]-|ATBB|ATATT)\w{16}[\w=-]*",
)
_ORIGIN = rb"([A-Za-z][\w+.-]{0,30}://)(?:([^/]*)@)?([^/@]*)"
_MANY_VALUED = (b"fetch", b"push", b"pushurl", b"path", b"extraheader", b"insteadof", b"helper")

Value = Optional[bytes]


class Merged(NamedTuple):
    safe: bytes
    """The host's file with the harmless edits."""
    whole: bytes
    """The host's file with all the edits."""
    held: tuple[bytes, ...] = ()
    """The masked keys whose edits are only in `whole`."""
    conflicts: tuple[bytes, ...] = ()
    """Those of `held` that the host has changed too. `whole` has the sandbox's value."""


class _Item(NamedTuple):
    """A section header, a setting (which has a name), or a comment (which has no section)."""

    start: int
    end: int
    section: bytes | None
    name: bytes = b""
    value: Value = None


def parse(data: bytes) -> list[tuple[bytes, Value]]:
    """The keys and values, as `git config --list` gives them. A key with no `=` has None."""
    return [(_key(i.section or b"", i.name), i.value) for i in _items(data) if i.name]


def mask(data: bytes) -> bytes:
    """The file with `***` for each credential. It is cut short where git would refuse it."""
    edits = []
    try:
        for item in _items(data):
            text = data[item.start : item.end]
            if item.section is None:
                edits.append((item.start, item.end, _mask_comment(text)))
            elif not item.name:
                masked = mask_text(item.section)
                text = text if masked == item.section else _header(masked)
                edits.append((item.start, item.end, text))
            else:
                value = _mask_value(item.section, item.name, item.value)
                text = text if value == item.value else _setting(text[: len(item.name)], value)
                edits.append((item.start, item.end, text))
    except ValueError:
        edits.append((edits[-1][1] if edits else 0, len(data), b"\n# The rest can't be parsed.\n"))
    return _splice(data, edits)


def mask_text(text: bytes) -> bytes:
    """Any text with `***` for the credentials in its URLs and headers, and for known tokens."""
    for pattern in _SECRETS:
        text = re.sub(pattern, rb"\1" + MASK, text)
    return text


def merge(
    base: bytes,
    theirs: bytes,
    host: bytes,
    *,
    folder: str,
    tree: str,
    checked: Callable[[str], bool] = lambda path: path.endswith(".git"),
) -> Merged:
    """Apply to `host` the edits that made `theirs` from `base`, which may be masked.

    `folder` is the real path of the git folder, and `tree` of the folder that the sandbox may
    write. A push runs the hooks of a local remote, so one within `tree` is harmless only if
    `checked` says that hooks and settings at its path are held back too.
    """
    before, after, real = _File(base), _File(theirs), _File(host)
    renames = _renames(before, after, real)
    if renames:
        before, real = before.renamed(renames), real.renamed(renames)
    judge = _Judge(real, folder, tree, checked)
    edits: dict[tuple[bytes, bytes], list[Value]] = {}
    held, conflicts, frozen = [], [], set()
    for slot in {**after.settings, **before.settings}:
        old, new, now = before.values(slot), after.values(slot), real.values(slot)
        if old == new or new == now or new == _mask_values(slot, now):
            continue
        if _mask_values(slot, now) != _mask_values(slot, old):
            if slot[1] in _MANY_VALUED or max(len(old), len(new), len(now)) > 1:
                new = _merge_values(slot, old, new, now)
            else:
                conflicts.append(slot)
        edits[slot] = real.unmask(slot, new)
        if not judge.keeps_credentials(slot, old, edits[slot]):
            frozen.add(slot[0])  # Half a remote would be of no use.
        if slot in conflicts[-1:] or not judge.allows(slot, new, edits[slot]):
            held.append(slot)
    held = list(dict.fromkeys([*held, *(slot for slot in edits if slot[0] in frozen)]))
    gone = before.headers.keys() - after.headers.keys()
    safe = whole = real.edited(edits, after, gone)
    if held:
        safe = real.edited({s: edits[s] for s in edits.keys() - held}, after, gone)
    if host == base and all(MASK not in (v or b"") for slot in edits for v in after.values(slot)):
        whole = theirs
        if not held and _is_plain(before, after):
            safe = theirs
    return Merged(safe, whole, *(tuple(_key(*slot) for slot in s) for s in (held, conflicts)))


def without(theirs: bytes, base: bytes, keys: Iterable[bytes]) -> bytes:
    """`theirs` with those keys as they are in `base`."""
    before = _File(base)
    slots = [(key.rpartition(b".")[0], key.rpartition(b".")[2]) for key in keys]
    return _File(theirs).edited({slot: before.values(slot) for slot in slots}, before, set())


def _items(data: bytes) -> Iterator[_Item]:
    if len(data) > MAX_SIZE or b"\0" in data:
        raise ValueError(f"a git config file is text of at most {MAX_SIZE >> 20} MiB")
    at, section, count = len(_BOM) if data.startswith(_BOM) else 0, b"", 0
    match = re.compile(_ITEM).match
    while at < len(data):
        found = match(data, at)
        if not found or found[0] == b"[]":
            line = data.count(b"\n", 0, at) + 1
            raise ValueError(f"line {line} is not in the syntax of git's config files")
        start, at = found.span()
        count += found.lastgroup is not None
        if count > _MAX_ITEMS:
            raise ValueError(f"a git config file may have at most {_MAX_ITEMS} lines")
        if found["comment"]:
            yield _Item(start, at, None)
        elif found["name"]:
            value = None if found["value"] is None else _unquote(found["value"])
            yield _Item(start, at, section, found["name"].lower(), value)
        elif found["section"] is not None:
            section = found["section"].lower()
            if found["subsection"] is not None:
                section += b"." + re.sub(rb"(?s)\\(.)", rb"\1", found["subsection"])
            yield _Item(start, at, section)


def _unquote(text: bytes) -> bytes:
    value, space, quoted = bytearray(), b"", False
    for piece in re.findall(_PIECE, text):
        if piece[:1] in b" \t\r" and not quoted:
            space = piece if value else b""
            continue
        value += space
        space = b""
        if piece == b'"':
            quoted = not quoted
        elif piece[:1] != b"\\":
            value += piece
        elif piece[1:] in _ESCAPES:
            value += _ESCAPES[piece[1:]]
        elif piece[1:] not in (b"", b"\n", b"\r\n"):
            raise ValueError("a value in a git config file has an unknown escape")
    return bytes(value)


def _key(section: bytes, name: bytes) -> bytes:
    return section + b"." + name if section else name


def _header(section: bytes) -> bytes:
    kind, dot, subsection = section.partition(b".")
    quoted = subsection.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return b'[%s "%s"]' % (kind, quoted) if dot else b"[%s]" % kind


def _setting(name: bytes, value: Value) -> bytes:
    if value is None:
        return name
    text = value
    for letter in (b"\\", b'"', b"n", b"t"):
        text = text.replace(_ESCAPES[letter], b"\\" + letter)
    return (b'%s = "%s"' if re.search(rb"\A | \Z|[#;\r]", value) else b"%s = %s") % (name, text)


def _splice(data: bytes, edits: Iterable[tuple[int, int, bytes]]) -> bytes:
    parts, at = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        parts += [data[at:start], text]
        at = max(at, end)
    return b"".join([*parts, data[at:]])


def _mask_value(section: bytes, name: bytes, value: Value) -> Value:
    if not value or value.lower() in (b"true", b"false"):
        return value
    if name == b"extraheader":
        # Under its own name, the masked header would make a server refuse a public repository.
        return b"X-Masked: " + MASK
    if name == b"helper" and b"password" in value and b"$" not in value:
        return b"!: " + MASK
    if re.fullmatch(_SECRET_NAME, name) and section not in (b"alias", b"color", b"advice"):
        return MASK
    if name.endswith(b"proxy") and b"://" not in value and b"@" in value:
        return MASK + value[value.rindex(b"@") :]
    return mask_text(value)


def _mask_values(slot: tuple[bytes, bytes], values: list[Value]) -> list[Value]:
    return [_mask_value(*slot, value) for value in values]


def _mask_comment(text: bytes) -> bytes:
    """A setting that was commented out may still hold a live token."""
    if found := re.fullmatch(rb"(?s)([#;\s]*([\w-]+)\s*=\s*)(.*)", text):
        return found[1] + (_mask_value(b"", found[2].lower(), found[3]) or b"")
    return mask_text(text)


def _merge_values(
    slot: tuple[bytes, bytes], old: list[Value], new: list[Value], now: list[Value]
) -> list[Value]:
    """Merge a multi-valued key that both sides changed: apply the sandbox's edits to the host's
    values.
    """
    removed = set(_mask_values(slot, list(set(old) - set(new))))
    kept = [value for value in now if _mask_value(*slot, value) not in removed]
    present = {*old, *kept, *_mask_values(slot, kept)}
    return kept + [value for value in new if value not in present]


class _File:
    """A parsed file. Sections go by their masked names, which both sides know."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.headers: dict[bytes, list[_Item]] = {}
        self.settings: dict[tuple[bytes, bytes], list[_Item]] = {}
        self.last: dict[bytes, _Item] = {}
        self._urls: list[re.Match[bytes]] | None = None
        section = b""
        for item in _items(data):
            if item.section is None:
                continue
            if item.name:
                self.settings.setdefault((section, item.name), []).append(item)
            else:
                section = mask_text(item.section)
                self.headers.setdefault(section, []).append(item)
            self.last[section] = item

    def values(self, slot: tuple[bytes, bytes]) -> list[Value]:
        return [item.value for item in self.settings.get(slot, ())]

    def renamed(self, renames: dict[bytes, bytes]) -> _File:
        edits = [
            (header.start, header.end, _header(new))
            for old, new in renames.items()
            for header in self.headers[old]
        ]
        return _File(_splice(self.data, edits))

    def unmask(self, slot: tuple[bytes, bytes], values: list[Value]) -> list[Value]:
        """The values with this file's credentials put back where they go to the same server."""
        own = self.values(slot)
        spare: dict[Value, list[Value]] = {}
        for value in reversed(own):
            spare.setdefault(_mask_value(*slot, value), []).append(value)
        logins = [found for value in own if (found := re.match(_ORIGIN, value or b"")) and found[2]]
        result: list[Value] = []
        for value in values:
            if spare.get(value):
                result.append(spare[value].pop())
            elif not value or MASK not in value:
                result.append(value)
            elif found := re.match(_ORIGIN, value):
                url = self._with_login(found, logins) if takes_url(_key(*slot)) else value
                result.append(url.replace(MASK + b"@", b""))
            elif _mask_value(*slot, value) != _mask_value(*slot, value.replace(MASK, b"x")):
                result.append(value)  # The user typed these stars; they mask no credential.
        return result

    def _with_login(self, url: re.Match[bytes], preferred: list[re.Match[bytes]]) -> bytes:
        for other in (*preferred[:_MAX_RENAMES], *self.urls()[:_MAX_RENAMES]):
            if mask_text(other.string) == url.string:
                return other.string
        for other in preferred[:_MAX_RENAMES]:
            if url[2] == MASK and other.group(1, 3) == url.group(1, 3):
                return other[0] + url.string[url.end() :]
        return url.string

    def urls(self) -> list[re.Match[bytes]]:
        if self._urls is None:
            slots = [slot for slot in self.settings if takes_url(_key(*slot))]
            found = (re.match(_ORIGIN, value or b"") for s in slots for value in self.values(s))
            self._urls = list(filter(None, found))
        return self._urls

    def edited(
        self, values: dict[tuple[bytes, bytes], list[Value]], model: _File, gone: set[bytes]
    ) -> bytes:
        """The text with those keys set, spelled and ordered as in `model`.

        The sections in `gone` lose their headers once they are empty.
        """
        edits: list[tuple[int, int, bytes]] = []
        added: dict[bytes, bytes] = {}
        for slot in (slot for slot in {**model.settings, **values} if slot in values):
            items, name = self.settings.get(slot, []), slot[1]
            for item in model.settings.get(slot, ())[:1]:
                name = model.data[item.start : item.start + len(name)]
            for item, value in zip(items, values[slot]):
                if item.value != value:
                    edits.append((item.start, item.end, _setting(name, value)))
            edits += map(self._removal, items[len(values[slot]) :])
            for value in values[slot][len(items) :]:
                added[slot[0]] = added.get(slot[0], b"") + b"\t%s\n" % _setting(name, value)
        used = {slot[0] for slot in {**self.settings, **values} if values.get(slot, True)}
        for section in gone - used:
            edits += map(self._removal, self.headers.get(section, ()))
        tail, unmasked = b"", set[bytes]()
        for section, lines in added.items():
            if section in self.last:
                at = self.last[section].end
                if rest := re.compile(rb"[ \t\r]*(?:[#;].*)?\n").match(self.data, at):
                    edits.append((rest.end(), rest.end(), lines))
                elif self.data[at:].lstrip().startswith(b"["):
                    edits.append((at, at, b"\n" + lines))
                else:
                    tail = lines + tail
            elif section:
                written = model.last[section].section or b""
                if MASK + b"@" in written:
                    written = written.replace(MASK + b"@", b"")
                    unmasked |= {section, written}
                tail += _header(written) + b"\n" + lines
            else:
                at = len(_BOM) if self.data.startswith(_BOM) else 0
                edits.append((at, at, lines))
        text = _splice(self.data, edits)
        while tail and text and (text[-1:] != b"\n" or text.endswith((b"\\\n", b"\\\r\n"))):
            text += b"\n"
        # Odd layouts must never move a setting into another section.
        result = _File(text + tail)
        for slot in {**self.settings, **values, **result.settings}:
            wanted = values.get(slot, self.values(slot))
            if result.values(slot) != wanted and slot[0] not in unmasked:
                raise ValueError("this git config file is laid out too oddly to be merged")
        return result.data

    def _removal(self, item: _Item) -> tuple[int, int, bytes]:
        """Removes the item, and its line if it has one to itself."""
        start = self.data.rfind(b"\n", 0, item.start) + 1
        end = self.data.find(b"\n", item.end) + 1 or len(self.data)
        shared = self.data[start : item.start].strip() or self.data[item.end : end].strip()
        return (item.start, item.end, b"") if shared else (start, end, b"")


def _renames(before: _File, after: _File, real: _File) -> dict[bytes, bytes]:
    """The remotes and branches that got new names, and take the host's other settings along."""

    def only_in(one: _File, other: _File) -> dict[bytes, set[tuple[bytes, Value]]]:
        found: dict[bytes, set[tuple[bytes, Value]]] = {}
        for (section, name), items in one.settings.items():
            if section not in other.headers and section.startswith((b"remote.", b"branch.")):
                found.setdefault(section, set()).update((name, item.value) for item in items)
        return dict(list(found.items())[:_MAX_RENAMES])

    def same(old: bytes, new: bytes) -> bool:
        identity = b"url" if old.startswith(b"remote.") else b"merge"
        return old[:7] == new[:7] and any(name == identity for name, _ in gone[old] & come[new])

    gone, come, renames = only_in(before, after), only_in(after, before), {}
    for old in (section for section in gone if section in real.headers):
        free = [new for new in come if new not in real.headers and is_plain_name(new[7:])]
        if likely := [new for new in free if MASK not in new and same(old, new)]:
            renames[old] = max(likely, key=lambda new: len(gone[old] & come[new]))
            del come[renames[old]]
    return renames


def _is_plain(before: _File, after: _File) -> bool:
    """Whether the sandbox's own text can stand for its harmless edits.

    Order matters among includes, and other programs' parsers differ from git's on odd lines.
    """

    def unlisted(file: _File) -> list[tuple[bytes, Value]]:
        return [(key, value) for key, value in parse(file.data) if not is_harmless(key, value)]

    new = set(after.data.split(b"\n")) - set(before.data.split(b"\n"))
    plain = rb'\[\w+(?: "[^"\\\x00-\x1f]{1,255}")?\]|[ \t]*(?:[\w#;][^\[\\\x00-\x1f\x7f]*)?'
    rest = iter(unlisted(before))
    return (
        not re.search(rb"\\\r?\n", after.data)
        and all(re.fullmatch(plain, line) for line in new)
        and all(setting in rest for setting in unlisted(after))
    )


class _Judge:
    """Decides whether an edit is harmless, given the host's config and its location."""

    def __init__(self, real: _File, folder: str, tree: str, checked: Callable[[str], bool]) -> None:
        self._real, self._folder, self._tree, self._checked = real, folder, tree, checked
        self._servers = {url.group(1, 3) for url in real.urls()}
        # With no URL of their own, a header and a helper's password go to every server.
        self._tells_all = any(
            real.values(slot) != _mask_values(slot, real.values(slot))
            for slot in ((b"http", b"extraheader"), (b"credential", b"helper"))
        )

    def keeps_credentials(
        self, slot: tuple[bytes, bytes], shown: list[Value], result: list[Value]
    ) -> bool:
        lost = set(self._real.values(slot)) - set(result) - set(shown)
        return all(_mask_value(*slot, value) == value for value in lost)

    def allows(self, slot: tuple[bytes, bytes], written: list[Value], result: list[Value]) -> bool:
        key, now = _key(*slot), set(self._real.values(slot))
        if key == b"core.worktree":
            return all(value and self._is_own_worktree(os.fsdecode(value)) for value in result)
        if not is_listed(key) or len(written) != len(result):
            return False
        for shown, value in zip(written, result):
            if value in now:
                continue
            if shown != value and _mask_value(*slot, value) != shown:
                return False
            if not is_harmless(key, shown):
                return False
            if takes_url(key) and not self._allows_url(slot, value or b""):
                return False
        return True

    def _allows_url(self, slot: tuple[bytes, bytes], url: bytes) -> bool:
        found = re.match(_ORIGIN, url)
        if found and found[1] != b"file://":
            known = found.group(1, 3) in self._servers
            return known or not (self._tells_all and found[1].startswith(b"http"))
        if found and b"%" in url:
            return False
        path = os.fsdecode(url.removeprefix(b"file://"))
        is_name = not slot[1].endswith(b"url") and "/" not in path
        if is_name or slot[0].startswith(b"submodule.") or re.match(r"[^/]*:", path):
            return True  # Nothing is pushed to a submodule's URL.
        top = self._folder.rpartition("/.git/")[0] or self._folder.removesuffix("/.git")
        place = _resolve(top, path)
        if place is None or path.startswith("~") or place.startswith(("/proc/", "/dev/")):
            return False
        return place == self._tree or not _within(place, self._tree) or self._checked(place)

    def _is_own_worktree(self, path: str) -> bool:
        place, real = _resolve(self._folder, path), self._real
        # A hook or a program that the host names by a relative path would be the new folder's.
        others = (_key(*slot) for slot in real.settings if slot != (b"core", b"worktree"))
        return (
            place is not None
            and os.path.realpath(place) == place
            and all(map(is_listed, others))
            and "/modules/" in self._folder
            and _within(place, self._tree)
            and ".git" not in place[len(self._tree) :].lower().split("/")
        )


def _resolve(folder: str, path: str) -> str | None:
    """Where `path` leads from `folder`, unless a `..` after what may be a link leaves it open."""
    if re.search(r"(?:\A|/)(?!\.\.?/)[^/]+/+(?:\./+)*\.\.(?:/|\Z)", path):
        return None
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
