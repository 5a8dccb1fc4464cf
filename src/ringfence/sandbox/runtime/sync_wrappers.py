"""Makes the synchronous API from the asynchronous one, so that there is only one to keep.

A synchronous object holds its asynchronous twin in `_twin`.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from ringfence.sandbox.runtime.waiting import block

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def function(twin: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(twin)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        return block(twin(*args, **keywords))

    return call


def converted(
    twin: Callable[Concatenate[Any, P], U], convert: Callable[[U], T]
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(twin)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return convert(twin(self._twin, *args, **keywords))

    return call


def method(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    return converted(twin, block)


def iterate(source: AsyncIterator[T]) -> Generator[T, None, None]:
    try:
        while True:
            yield block(anext(source))
    except StopAsyncIteration:
        return
    finally:
        block(source.aclose())  # type: ignore[attr-defined]


@contextlib.contextmanager
def enter(manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
    """For a manager that swallows no exception."""
    value = block(manager.__aenter__())
    try:
        yield value
    finally:
        block(manager.__aexit__(None, None, None))


def attribute(name: str) -> Any:
    return property(lambda self: getattr(self._twin, name))
