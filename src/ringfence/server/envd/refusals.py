"""Words what goes wrong in a sandbox as the status that E2B's SDKs expect for it."""

from __future__ import annotations

import base64
import contextlib
import errno
from collections.abc import Iterator

from starlette.requests import Request

from ringfence.errors import RingfenceError
from ringfence.guest.wire import ProtocolError
from ringfence.server.errors import HttpError, as_http
from ringfence.server.hosted import Hosted, not_found

_USERS = ("", "user", "sandbox")  # E2B's name for the one user, and ours
_STATUSES = {
    404: "ENOENT",
    400: "EINVAL EISDIR ENOTDIR ENAMETOOLONG ELOOP E2BIG EBUSY ENOTEMPTY EEXIST EPIPE ETXTBSY",
    403: "EACCES EPERM EROFS",
    429: "ENOBUFS",
    501: "ENOSYS ENOTSUP",
    507: "ENOSPC EFBIG EDQUOT",
}
_STATUS_OF = {
    getattr(errno, name): status for status, names in _STATUSES.items() for name in names.split()
}


@contextlib.contextmanager
def translated(hosted: Hosted) -> Iterator[None]:
    """Whatever fails in the block is an `HttpError`."""
    try:
        yield
    except (RingfenceError, ProtocolError, OSError) as error:
        if hosted.ended.is_set():
            raise not_found(hosted.id) from None
        if isinstance(error, RingfenceError):
            raise as_http(error) from None
        if isinstance(error, ProtocolError):
            raise HttpError(500, f"the sandbox answered with {error}") from None
        message = f"{error.filename!r}: {error.strerror}" if error.filename else error.strerror
        raise HttpError(_STATUS_OF.get(error.errno, 500), str(message)) from None


def check_user(request: Request) -> None:
    """A call names its user in the query, or as the name in Basic authorization."""
    users = [request.query_params.get("username", "")]
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            users.append(base64.b64decode(encoded, validate=True).decode().partition(":")[0])
        except ValueError:
            raise HttpError(400, "the Authorization header is no name in base64") from None
    for user in users:
        if user not in _USERS:
            raise HttpError(
                400,
                f"the user {user[:64]!r} can't be had: a ringfence sandbox has one user, with no "
                "privileges; leave `user` out, and put what needs root in the template's image",
            )
