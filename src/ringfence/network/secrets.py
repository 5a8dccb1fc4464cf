"""Puts secrets into requests in place of their placeholders, and takes them out of replies."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
from collections.abc import Iterable

from ringfence.network.rules import Host, RuleSet, permits
from ringfence.redaction import spellings

_SHORTEST = 8  # A reply that matched a shorter encoding by chance would be damaged.


class Secret:
    def __init__(self, name: str, placeholder: str, value: str, hosts: Iterable[str]) -> None:
        self.name = name
        self.placeholder = placeholder.encode()
        self.value = value.encode()
        self._hosts = RuleSet(hosts)

    def is_for(self, host: Host, port: int) -> bool:
        return bool(self._hosts.on_any_port(host, port))

    def fits(self, host: Host, port: int, method: str, path: str) -> bool:
        return any(permits(rule, method, path) for rule in self._hosts.on_any_port(host, port))

    def spellings(self) -> set[bytes]:
        """The encodings in which a server might echo the value."""
        encoded = {form.rstrip(b"=") for form in spellings.wrappable(self.value)}
        whole = {base64.b64encode(self.value).rstrip(b"="), self.value.hex().encode()}
        return spellings.inline(self.value) | whole | {f for f in encoded if len(f) >= _SHORTEST}


class Swapper:
    """Swaps secrets and placeholders on one connection. A reply may be split at any byte."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self._swaps = {
            form: secret.placeholder for secret in secrets for form in secret.spellings()
        }
        self._held = b""
        self.same_size = False
        """Keep every length, for streams whose framing we don't rewrite."""
        self._compile()

    def __bool__(self) -> bool:
        return bool(self._swaps)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def fill(self, header: bytes, secrets: Iterable[Secret]) -> bytes:
        """A request header's value, with these secrets in place."""
        scheme, _, token = header.partition(b" ")
        text, is_basic = header, False
        if scheme.lower() == b"basic":
            with contextlib.suppress(binascii.Error):
                text, is_basic = base64.b64decode(token.strip(), validate=True), True
        filled = text
        for secret in secrets:
            filled = filled.replace(secret.placeholder, secret.value)
        if not is_basic or filled == text:
            return header if is_basic else filled
        encoded = base64.b64encode(filled)
        if encoded not in self._swaps:
            if len(self._swaps) > 256:
                raise ValueError("too many different credentials on one connection")
            self._swaps[encoded] = token.strip()
            self._compile()
        return scheme + b" " + encoded

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(self._swap, data) if self._swaps else data

    def feed(self, data: bytes) -> bytes:
        """Replace the secrets in more of a reply. A tail that could begin one is held back."""
        if not self._swaps:
            return data
        data, parts, done = self._held + data, [], 0
        partial_start = self._partial_match_start(data, 0)
        for found in self._pattern.finditer(data):
            if found.start() >= partial_start:
                break
            parts += [data[done : found.start()], self._swap(found)]
            done = found.end()
            if done > partial_start:
                partial_start = self._partial_match_start(data, done)
        self._held = data[partial_start:]
        return b"".join([*parts, data[done:partial_start]])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)

    def _partial_match_start(self, data: bytes, start: int) -> int:
        """Where the longest tail begins that is the start of a value, and not all of it."""
        earliest = len(data)
        for form in self._swaps:
            at = data.find(form[:1], max(start, len(data) - len(form) + 1))
            while 0 <= at < earliest and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1)
            earliest = at if 0 <= at < earliest else earliest
        return earliest

    def _swap(self, found: re.Match[bytes]) -> bytes:
        placeholder, size = self._swaps[found[0]], len(found[0])
        return placeholder[:size].ljust(size, b"*") if self.same_size else placeholder

    def _compile(self) -> None:
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
