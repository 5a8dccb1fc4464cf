"""Grants, and the table that looks up their tokens and counts their uses."""

from __future__ import annotations

import hashlib
import math
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ringfence.errors import Busy, Denied, PolicyError
from ringfence.gate import limits
from ringfence.gate.limits import Rate
from ringfence.gate.refusal import TOKEN_PREFIX, Refusal
from ringfence.policy.kinds import format_time, quote, suggest

if TYPE_CHECKING:
    from ringfence.gate.call import Tool
    from ringfence.gate.gate import Gate

MAX_GRANTS = 100_000
_FIRST_SWEEP = 256
_NEW_GRANT = "make a new grant"


class Grant:
    """The right to call some of a gate's tools. Made by `Gate.grant` and `Grant.narrow`."""

    __slots__ = ("_deadline", "_names", "_parent", "_rate", "_revoked", "_table", "_token", "_uses")

    def __init__(
        self,
        table: GrantTable,
        parent: Grant | None,
        names: frozenset[str] | None,
        expires: float,
        uses: float,
        rate: Rate | None,
    ) -> None:
        self._table = table
        self._parent = parent
        self._names = names
        self._deadline = _now() + expires
        self._uses = uses
        self._rate = rate
        self._revoked = False
        self._token = TOKEN_PREFIX + secrets.token_urlsafe(32)

    @property
    def token(self) -> str:
        """The secret that `Gate.call` takes."""
        return self._token

    def revoke(self) -> None:
        """End this grant and all that were narrowed from it. Calls already running finish."""
        with self._table.lock:
            self._revoked = True

    def narrow(
        self,
        names: Iterable[str] | None = None,
        *,
        expires: float | str | None = None,
        uses: int | None = None,
        rate: str | None = None,
    ) -> Grant:
        """A child grant. Its calls also count against this one's uses and rate."""
        return self._table.issue(self, names, expires, uses, rate)

    def __repr__(self) -> str:
        tools = "every tool" if self._names is None else ", ".join(sorted(self._names))
        return f"<Grant of {tools or 'no tool'}>"

    def _covers(self, name: str) -> bool:
        return self._names is None or name in self._names

    def _lineage(self) -> Iterator[Grant]:
        grant: Grant | None = self
        while grant:
            yield grant
            grant = grant._parent

    def _ending(self, now: float) -> str | None:
        for grant in self._lineage():
            if grant._revoked:
                return "was revoked"
            if now >= grant._deadline:
                return "has expired"
            if grant._uses <= 0:
                return "is spent: it has no uses left"
        return None

    def _require_live(self) -> None:
        if ending := self._ending(_now()):
            raise Refusal(f"The grant {ending}. Ask for a new one.", _NEW_GRANT)


class GrantTable:
    """One gate's grants. One lock covers every count, so a call spends all of them or none."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.lock = threading.RLock()  # A signal handler may revoke.
        self._grants: dict[bytes, Grant] = {}
        self._sweep_at = _FIRST_SWEEP

    def issue(
        self,
        parent: Grant | None,
        names: Iterable[str] | None,
        expires: float | str | None,
        uses: int | None,
        rate: str | None,
    ) -> Grant:
        grant = Grant(
            self,
            parent,
            self._chosen(parent, names),
            limits.seconds("expires", expires),
            limits.count("uses", uses),
            None if rate is None else Rate(rate),
        )
        with self.lock:
            if parent and (ending := parent._ending(_now())):
                raise Denied(f"The grant {ending}, so it can't be narrowed.")
            if len(self._grants) >= min(self._sweep_at, MAX_GRANTS):
                self._sweep()
            if len(self._grants) >= MAX_GRANTS:
                raise Busy(f"{MAX_GRANTS} grants are live; revoke some, or give them `expires`")
            self._grants[_digest(grant.token)] = grant
        return grant

    def find(self, token: object) -> Grant:
        if grant := self._grants.get(_digest(token)):
            return grant
        raise Refusal("The token is unknown, or its grant ended. Ask for a new one.", _NEW_GRANT)

    def admit(self, grant: Grant, tool: Tool, *, spend: bool) -> None:
        """Refuse unless the grant and every rate allow one more call; with `spend`, count it."""
        with self.lock:
            grant._require_live()
            now = _now()
            rates = [
                (ancestor._rate, "the grant") for ancestor in grant._lineage() if ancestor._rate
            ]
            if tool.rate:
                rates.append((tool.rate, "the tool"))
            if rates:
                rate, owner = max(rates, key=lambda pair: pair[0].wait(now))
                if wait := rate.wait(now):
                    raise Refusal(
                        f"The call to {tool.name} is over {owner}'s rate limit of {rate.text}. "
                        f"Try again in {format_time(math.ceil(wait * 10) / 10)}.",
                        f"raise {owner}'s rate",
                    )
            if spend:
                for rate, _ in rates:
                    rate.spend(now)
                for ancestor in grant._lineage():
                    ancestor._uses -= 1

    def _chosen(self, parent: Grant | None, names: Iterable[str] | None) -> frozenset[str] | None:
        if names is None:
            return parent._names if parent else None
        chosen = frozenset([names] if isinstance(names, str) else names)
        known = self.gate._tools
        for name in chosen:
            if name not in known:
                hint = suggest(name, known) if known else "register it first"
                raise PolicyError(f"no tool is called {quote(name)}; {hint}")
            if parent and not parent._covers(name):
                raise Denied(f"The grant doesn't cover {name}, so a child of it can't.")
        return chosen

    def _sweep(self) -> None:
        now = _now()
        self._grants = {key: grant for key, grant in self._grants.items() if not grant._ending(now)}
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._grants))


def _digest(token: object) -> bytes:
    """The key that a token is looked up by, so that a look-up's timing says nothing about it."""
    if not isinstance(token, str):
        return b""
    return hashlib.sha256(token[:256].encode(errors="replace")).digest()


def _now() -> float:
    if not hasattr(time, "clock_gettime"):  # Windows
        return time.monotonic()
    # Unlike the monotonic clock, this one runs on while a laptop sleeps.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
