"""Refusals, each with its HTTP status."""

from __future__ import annotations

from collections.abc import Mapping

from ringfence.errors import Busy, Denied, PolicyError, RingfenceError, Unavailable

RETRY_AFTER = {"Retry-After": "1"}


class HttpError(Exception):
    """Raised by a route; the client gets `{"code": status, "message": message}`."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers


def unsupported(what: str, instead: str) -> HttpError:
    return HttpError(501, f"ringfence doesn't support {what}; {instead}")


def as_http(error: RingfenceError) -> HttpError:
    if isinstance(error, Busy):
        return HttpError(429, str(error), RETRY_AFTER)
    if isinstance(error, PolicyError | Unavailable):
        return HttpError(400, str(error))
    return HttpError(403 if isinstance(error, Denied) else 500, str(error))
