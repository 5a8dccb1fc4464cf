"""Refusals, each with its HTTP status."""

from __future__ import annotations

import errno
import logging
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


def refuse_fields(asked: object, instead: Mapping[str, str]) -> None:
    """Refuse, by name, any of these fields that asks for something."""
    for name, advice in instead.items():
        if getattr(asked, name):
            raise unsupported(f"`{name}`", advice)


def as_http(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return HttpError(429, "the server is out of descriptors; try again", RETRY_AFTER)
    if not isinstance(error, RingfenceError):
        logging.getLogger("ringfence.server").error("a request failed", exc_info=error)
        return HttpError(500, "the server failed; its log says why")
    if isinstance(error, Busy):
        return HttpError(429, str(error), RETRY_AFTER)
    if isinstance(error, PolicyError | Unavailable):
        return HttpError(400, str(error))
    return HttpError(403 if isinstance(error, Denied) else 500, str(error))
