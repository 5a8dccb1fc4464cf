"""Environment variables as a value."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping


class Variables(Mapping[str, str]):
    """A mapping that can't change, so that a policy holding it can be hashed."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> ItemsView[str, str]:
        return self._values.items()

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __or__(self, other: Mapping[str, str]) -> Variables:
        return Variables({**self._values, **other})

    def __reduce__(self) -> tuple[object, ...]:
        return Variables, (self._values,)

    def __repr__(self) -> str:
        return repr(self._values)
