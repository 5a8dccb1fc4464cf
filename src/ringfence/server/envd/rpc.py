"""Connect RPC with the JSON codec: makes a route of each kind of method.

A request that can't be read or admitted is refused by its HTTP status, as on any route. What a
method raises is a Connect error.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeAlias, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ringfence.server import access, bodies
from ringfence.server.envd import framing, refusals
from ringfence.server.envd.allowances import Allowances
from ringfence.server.envd.streaming import Streamed
from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted, not_found
from ringfence.server.routes import Route, answer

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

T = TypeVar("T")
Messages: TypeAlias = AsyncGenerator[object, None]


class Message(msgspec.Struct, rename="camel", omit_defaults=True):
    """As protobuf writes it in JSON. By itself, the message with no fields."""


def out_of_time() -> HttpError:
    return HttpError(504, "the call ran out of time")


def unary(
    path: str,
    method: Callable[[Hosted, T], Awaitable[object]],
    asks: type[T],
    answers: object = Message,
) -> Route:
    async def handle(request: Request) -> Response:
        hosted = await _admit(request, "application/json")
        asked = _parse(await _body(request, hosted) or b"{}", asks)
        try:
            with refusals.translated(hosted):
                return answer(await method(hosted, asked))
        except HttpError as error:
            told = msgspec.json.encode(_told(error))
            return Response(told, error.status, error.headers, "application/json")

    return Route("POST", path, handle, method.__doc__ or "", asks, answers)


def server_stream(
    path: str,
    method: Callable[[Hosted, T, float | None], Messages],
    asks: type[T],
    activity_check: object,
) -> Route:
    """`method` is also told the call's time limit. `activity_check` is the keep-alive message."""

    async def handle(request: Request) -> Response:
        hosted = await _admit(request, STREAM_TYPE)
        timeout, pause = _timeout(request), _number(request, "keepalive-ping-interval")
        decoder = framing.Decoder()
        with _well_framed():
            messages = decoder.feed(await _body(request, hosted))
            if (message := next(messages, None)) is None or next(messages, None) is not None:
                raise framing.FramingError("this method takes exactly one whole message")
            decoder.finish()
        answers = method(hosted, _parse(message, asks), timeout)
        frames = _frames(hosted, answers, timeout, pause or _KEEP_ALIVE, activity_check)
        return await Streamed(frames, {"content-type": STREAM_TYPE}).begun()

    return Route("POST", path, handle, method.__doc__ or "", STREAM_TYPE, STREAM_TYPE)


def client_stream(
    path: str, method: Callable[[Hosted, AsyncIterator[T]], Awaitable[None]], asks: type[T]
) -> Route:
    async def messages(request: Request, count: Callable[[int], None]) -> AsyncIterator[T]:
        decoder = framing.Decoder()
        # Not `bodies.chunks`: this may be someone typing, with no pace and no end.
        with _well_framed():
            async for chunk in request.stream():
                for message in decoder.feed(chunk):
                    yield _parse(message, asks)
                    await asyncio.sleep(0)
                count(decoder.held)
            decoder.finish()

    async def handle(request: Request) -> Response:
        hosted = await _admit(request, STREAM_TYPE)
        timeout, allowances = _timeout(request), hosted.attached(Allowances)
        with allowances.streams.hold(), allowances.arriving.varying() as count:
            try:
                with refusals.translated(hosted):
                    async with _while_alive(hosted, timeout):
                        await method(hosted, messages(request, count))
            except HttpError as error:
                return Response(_end(error), media_type=STREAM_TYPE)
        return Response(_frame({}) + _end(), media_type=STREAM_TYPE)

    return Route("POST", path, handle, method.__doc__ or "", STREAM_TYPE, STREAM_TYPE)


async def _admit(request: Request, media_type: str) -> Hosted:
    hosted = await access.sandbox_for(request)
    headers = request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise HttpError(415, f"this method takes only {media_type}; use the JSON codec")
    for name in ("content-encoding", "connect-content-encoding"):
        if headers.get(name, "identity").lower() != "identity":
            raise HttpError(415, "this method takes no compression; send the message as it is")
    refusals.check_user(request)
    return hosted


async def _body(request: Request, hosted: Hosted) -> bytes:
    body = bytearray()
    with hosted.attached(Allowances).arriving.varying() as count:
        async for chunk in bodies.chunks(request, framing.MAX_MESSAGE):
            body += chunk
            count(len(body))
    return bytes(body)


def _parse(message: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(message, type=shape, strict=False)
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
async def _while_alive(hosted: Hosted, seconds: float | None) -> AsyncIterator[None]:
    async def cut_short() -> None:
        await hosted.ended.wait()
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
        raise not_found(hosted.id) if hosted.ended.is_set() else out_of_time() from None


async def _frames(
    hosted: Hosted, messages: Messages, timeout: float | None, pause: int, activity_check: object
) -> AsyncGenerator[bytes, None]:
    clock = asyncio.get_running_loop().time
    deadline = clock() + (timeout or float("inf"))
    with hosted.attached(Allowances).streams.hold():
        yield b""  # It is admitted.
        coming, begun = None, False
        try:
            while (left := deadline - clock()) > 0:
                coming = coming or asyncio.ensure_future(anext(messages, None))
                await asyncio.wait([coming], timeout=min(pause, left))
                if coming.done():
                    with refusals.translated(hosted):
                        message, coming, begun = coming.result(), None, True
                    if message is None:
                        break
                    yield _frame(message)
                elif begun and pause < left:  # The SDKs take the first message for the start.
                    yield _frame(activity_check)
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


def _told(error: HttpError) -> dict[str, str]:
    return {"code": _CODES.get(error.status, "internal"), "message": error.message}


def _frame(message: object, flags: int = 0) -> bytes:
    return framing.frame(msgspec.json.encode(message), flags)


def _end(error: HttpError | None = None) -> bytes:
    return _frame({"error": _told(error)} if error else {}, framing.END_OF_STREAM)
