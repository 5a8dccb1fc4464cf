"""The synchronous API. Each call is its asynchronous twin, run to its end on the calling thread."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ringfence.policy import Policy
from ringfence.sandbox import once
from ringfence.sandbox.lasting import AsyncSandbox
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.session import OnEvent
from ringfence.sandbox.waiting import block

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _function(twin: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(twin)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        return block(twin(*args, **keywords))

    return call


def _converted(
    twin: Callable[Concatenate[Any, P], U], convert: Callable[[U], T]
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(twin)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return convert(twin(self._twin, *args, **keywords))

    return call


def _method(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    return _converted(twin, block)


def _iterate(source: AsyncIterator[T]) -> Iterator[T]:
    try:
        while True:
            yield block(anext(source))
    except StopAsyncIteration:
        return
    finally:
        block(source.aclose())  # type: ignore[attr-defined]


def _attribute(name: str) -> Any:
    doc = getattr(AsyncSandbox, name).__doc__ if hasattr(AsyncSandbox, name) else None
    return property(lambda self: getattr(self._twin, name), doc=doc)


run = _function(once.run)
run_code = _function(once.run_code)


class Process:
    __doc__ = AsyncProcess.__doc__

    def __init__(self, twin: AsyncProcess) -> None:
        self._twin = twin

    write = _method(AsyncProcess.write)
    close_stdin = _method(AsyncProcess.close_stdin)
    chunks = _converted(AsyncProcess.chunks, _iterate)
    signal = _method(AsyncProcess.signal)
    kill = _method(AsyncProcess.kill)
    wait = _method(AsyncProcess.wait)


class Sandbox:
    __doc__ = AsyncSandbox.__doc__

    def __init__(
        self, policy: Policy | None = None, *, on_event: OnEvent | None = None, **fields: object
    ) -> None:
        self._twin = block(AsyncSandbox.open(policy, on_event=on_event, **fields))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    id: str = _attribute("id")
    cwd: str = _attribute("cwd")
    policy: Policy = _attribute("policy")
    backend: str = _attribute("backend")
    enforced: dict[str, str] = _attribute("enforced")

    run = _method(AsyncSandbox.run)
    run_code = _method(AsyncSandbox.run_code)
    spawn = _converted(AsyncSandbox.spawn, lambda started: Process(block(started)))
    usage = _method(AsyncSandbox.usage)
    close = _method(AsyncSandbox.close)
