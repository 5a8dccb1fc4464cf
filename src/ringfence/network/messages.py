"""What the caller and the proxy process send each other, in `marshal` form. Both are trusted."""

from __future__ import annotations

from typing import Literal, TypeAlias, TypedDict


class ProxySettings(TypedDict):
    """How the proxy is to serve one sandbox. Sent once, with the sandbox's listening sockets."""

    allow: tuple[str, ...]
    deny: tuple[str, ...]
    only: tuple[str, ...]
    """Host rules that narrow `allow`; `("*",)` takes nothing away."""
    pins: dict[str, str]
    """The address to connect to for a name, in place of a look-up."""
    secrets: list[tuple[str, str, str, tuple[str, ...]]]
    """Each secret's name, placeholder, value and host rules."""
    bandwidth: float | None
    """Bytes a second, for all of the sandbox's connections together."""
    authority: tuple[str, str]
    """The certificate and key, in PEM, that sign for hosts whose TLS the proxy terminates."""
    trust: str
    """The certificates, in PEM, that real servers are verified against."""
    proxies: dict[str, str]
    """The caller's own proxy variables, by their lower-case names."""
    asks: bool
    """Whether an unlisted host is put to the caller as a question."""
    reports_connections: bool
    explicit_port: int
    """The loopback port at which clients speak HTTP CONNECT or SOCKS5."""
    login: str
    """The USER:PASSWORD that `explicit_port` requires, or "" if only the sandbox can reach it."""


FromProxy: TypeAlias = (
    tuple[Literal["denial"], str, str, str, tuple[str, str] | None]  # the fields of a `Denial`
    | tuple[Literal["connection"], str, int]  # host and port
    | tuple[Literal["question"], str]  # may the sandbox connect to this HOST:PORT?
    | tuple[Literal["settled"], int]  # all denials before this "settle" have been sent
    | tuple[Literal["adopted"]]  # sent by `packets.adopt`, and needs no action
)

ToProxy: TypeAlias = (
    tuple[Literal["answer"], str, bool]  # to the question about this HOST:PORT
    | tuple[Literal["settle"], int]  # a run has ended; send its denials, then this number back
)
