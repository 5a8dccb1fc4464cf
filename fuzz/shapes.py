"""Ways to read a fuzzer's bytes as something with more structure."""

from collections.abc import Callable, Iterable

_BREAK = b"\xfe\xfe"


def join(*steps: tuple[int, int, bytes]) -> bytes:
    return _BREAK.join(bytes([kind, number]) + payload for kind, number, payload in steps)


def steps(data: bytes) -> list[tuple[int, int, bytes]]:
    """Frames as `join` wrote them. With no lengths to keep right, a payload can grow or shrink."""
    return [(part[0], part[1], part[2:]) for part in data.split(_BREAK) if len(part) > 1]


def pieces(data: bytes) -> list[bytes]:
    """`data`, cut as its last byte says."""
    size = data[-1] % 16 + 1 if data else 1
    return [data[start : start + size] for start in range(0, len(data), size)]


def drain(
    feed: Callable[[bytes], Iterable[object]], parts: Iterable[bytes], refusal: type[Exception]
) -> tuple[list[object], bool]:
    """What a decoder makes of `parts`, and whether it then refused."""
    found = []
    try:
        for part in parts:
            for item in feed(part):
                found.append(item)
    except refusal:
        return found, True
    return found, False
