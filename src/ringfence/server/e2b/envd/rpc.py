"""Connect RPC with the JSON codec: builds a route for a unary or a streaming method.

A request that can't be parsed or authenticated is refused with an HTTP status, as on any route.
What a method raises becomes a Connect error, with the code that E2B's SDKs expect.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeAlias, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ringfence.errors import RingfenceError
from ringfence.guest.wire import ProtocolError
from ringfence.server.e2b import access
from ringfence.server.e2b.envd import framing
from ringfence.server.e2b.instance import Instance, Quotas, not_found
from ringfence.server.e2b.routes import Route, StreamedResponse, answer
from ringfence.server.http import HttpError, as_http, body_chunks

STREAM_TYPE = "application/connect+json"
_KEEP_ALIVE = 50  # seconds, unless the client asks for another pause
_CODES = {
    400: "invalid_argument",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}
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

T = TypeVar("T")
Messages: TypeAlias = AsyncGenerator[object, None]


class Message(msgspec.Struct, rename="camel", omit_defaults=True):
    """A message in protobuf's JSON mapping. Used directly, it is the empty message."""


def out_of_time() -> HttpError:
    return HttpError(504, "the call ran out of time")


def unary(
    path: str,
    method: Callable[[Instance, T], Awaitable[object]],
    asks: type[T],
    answers: object = Message,
) -> Route:
    async def handle(request: Request) -> Response:
        instance = await _admit(request, "application/json")
        asked = _parse(await _body(request, instance) or b"{}", asks)
        try:
            with translated(instance):
                return answer(await method(instance, asked))
        except HttpError as error:
            body = msgspec.json.encode(_error_body(error))
            return Response(body, error.status, error.headers, "application/json")

    return Route("POST", path, handle, method.__doc__ or "", asks, answers)


def server_stream(
    path: str,
    method: Callable[[Instance, T, float | None], Messages],
    asks: type[T],
    keep_alive: object,
) -> Route:
    """`method` is also told the call's time limit. `keep_alive` is the keep-alive message."""

    async def handle(request: Request) -> Response:
        instance = await _admit(request, STREAM_TYPE)
        timeout, pause = _timeout(request), _number(request, "keepalive-ping-interval")
        decoder = framing.Decoder()
        with _well_framed():
            messages = decoder.feed(await _body(request, instance))
            if (message := next(messages, None)) is None or next(messages, None) is not None:
                raise framing.FramingError("this method takes exactly one whole message")
            decoder.finish()
        answers = method(instance, _parse(message, asks), timeout)
        frames = _frames(instance, answers, timeout, pause or _KEEP_ALIVE, keep_alive)
        return await StreamedResponse(frames, {"content-type": STREAM_TYPE}).begun()

    return Route("POST", path, handle, method.__doc__ or "", STREAM_TYPE, STREAM_TYPE)


def client_stream(
    path: str, method: Callable[[Instance, AsyncIterator[T]], Awaitable[None]], asks: type[T]
) -> Route:
    async def messages(request: Request, count: Callable[[int], None]) -> AsyncIterator[T]:
        decoder = framing.Decoder()
        # Not `body_chunks`: this may be someone typing, with no pace and no end.
        with _well_framed():
            async for chunk in request.stream():
                for message in decoder.feed(chunk):
                    yield _parse(message, asks)
                    await asyncio.sleep(0)
                count(decoder.held)
            decoder.finish()

    async def handle(request: Request) -> Response:
        instance = await _admit(request, STREAM_TYPE)
        timeout, quotas = _timeout(request), instance.attached(Quotas)
        with quotas.streams.hold(), quotas.arriving.varying() as count:
            try:
                with translated(instance):
                    async with _while_alive(instance, timeout):
                        await method(instance, messages(request, count))
            except HttpError as error:
                return Response(_end(error), media_type=STREAM_TYPE)
        return Response(_frame({}) + _end(), media_type=STREAM_TYPE)

    return Route("POST", path, handle, method.__doc__ or "", STREAM_TYPE, STREAM_TYPE)


async def _admit(request: Request, media_type: str) -> Instance:
    instance = await access.sandbox_for(request)
    headers = request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise HttpError(415, f"this method takes only {media_type}; use the JSON codec")
    for name in ("content-encoding", "connect-content-encoding"):
        if headers.get(name, "identity").lower() != "identity":
            raise HttpError(415, "this method takes no compression; send the message as it is")
    check_user(request)
    return instance


async def _body(request: Request, instance: Instance) -> bytes:
    body = bytearray()
    with instance.attached(Quotas).arriving.varying() as count:
        async for chunk in body_chunks(request, framing.MAX_MESSAGE):
            body += chunk
            count(len(body))
    return bytes(body)


def _parse(message: bytes, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(message, type=schema, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"the message's JSON is wrong: {str(error)[:300]}") from None


@contextlib.contextmanager
def _well_framed() -> Iterator[None]:
    try:
        yield
    except framing.FramingError as error:
        raise HttpError(413 if isinstance(error, framing.TooLarge) else 400, str(error)) from None


def _number(request: Request, header: str) -> int:
    text = request.headers.get(header, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise HttpError(400, f"{header} must be a whole number of at most 10 digits")
    return int(text)


def _timeout(request: Request) -> float | None:
    return _number(request, "connect-timeout-ms") / 1000 or None


@contextlib.asynccontextmanager
async def _while_alive(instance: Instance, seconds: float | None) -> AsyncIterator[None]:
    async def cut_short() -> None:
        await instance.ended.wait()
        if not limit.expired():
            limit.reschedule(0)

    try:
        async with asyncio.timeout(seconds) as limit:
            guard = asyncio.create_task(cut_short())
            try:
                yield
            finally:
                guard.cancel()
    except TimeoutError:
        raise not_found(instance.id) if instance.ended.is_set() else out_of_time() from None


async def _frames(
    instance: Instance, messages: Messages, timeout: float | None, pause: int, keep_alive: object
) -> AsyncGenerator[bytes, None]:
    clock = asyncio.get_running_loop().time
    deadline = clock() + (timeout or float("inf"))
    with instance.attached(Quotas).streams.hold():
        yield b""  # The stream is within its quota, so the response can start.
        coming, begun = None, False
        try:
            while (left := deadline - clock()) > 0:
                coming = coming or asyncio.ensure_future(anext(messages, None))
                await asyncio.wait([coming], timeout=min(pause, left))
                if coming.done():
                    with translated(instance):
                        message, coming, begun = coming.result(), None, True
                    if message is None:
                        break
                    yield _frame(message)
                elif begun and pause < left:  # The SDKs take the first message for the start.
                    yield _frame(keep_alive)
            else:
                raise out_of_time()
            last = _end()
        except HttpError as error:
            last = _end(error)
        finally:
            if coming:
                coming.cancel()
                await asyncio.gather(coming, return_exceptions=True)
            await messages.aclose()
    yield last


def _error_body(error: HttpError) -> dict[str, str]:
    return {"code": _CODES.get(error.status, "internal"), "message": error.message}


def _frame(message: object, flags: int = 0) -> bytes:
    return framing.frame(msgspec.json.encode(message), flags)


def _end(error: HttpError | None = None) -> bytes:
    return _frame({"error": _error_body(error)} if error else {}, framing.END_OF_STREAM)


@contextlib.contextmanager
def translated(instance: Instance) -> Iterator[None]:
    """Turn a failure of the sandbox or of a file operation into an `HttpError`."""
    try:
        yield
    except (RingfenceError, ProtocolError, OSError) as error:
        if instance.ended.is_set():
            raise not_found(instance.id) from None
        if isinstance(error, RingfenceError):
            raise as_http(error) from None
        if isinstance(error, ProtocolError):
            raise HttpError(500, f"the sandbox answered with {error}") from None
        message = f"{error.filename!r}: {error.strerror}" if error.filename else error.strerror
        raise HttpError(_STATUS_OF.get(error.errno, 500), str(message)) from None


def check_user(request: Request) -> None:
    """Refuse any user but the sandbox's one, named in the query or in Basic authorization."""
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
