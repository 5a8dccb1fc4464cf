"""How much an image may hold, and the count that is kept while it is read."""

from collections.abc import Callable

from ringfence.policy import format_size

MAX_SIZE = 32 << 30  # bytes, packed or unpacked
MAX_GROWTH = 100  # times its packed size...
ALWAYS_ALLOWED = 256 << 20  # ...once it is larger than this
MAX_ENTRIES = 1_000_000
MAX_LAYERS = 256
MAX_DEPTH = 100  # folders
MAX_DOCUMENT = 4 << 20  # a manifest or a configuration
MAX_ENVIRONMENT = 64 << 10
MAX_WORKDIR = 1024
MAX_HEADER = 256 << 10  # of one entry in a tar file
ENTRY_COST = 1024  # bytes; an empty file or folder takes room too

Progress = Callable[[str, int, int | None], None]
"""Called with the step's name, the bytes done, and the total if that is known."""


def silent(step: str, done: int, total: int | None) -> None:
    """Progress that nobody watches."""


class BadImage(Exception):
    """What is wrong with an image, in words that follow its name."""


class Budget:
    def __init__(self, packed: int) -> None:
        self._limit = min(MAX_SIZE, max(ALWAYS_ALLOWED, MAX_GROWTH * packed))
        self._size = self._entries = 0

    def spend(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise BadImage(
                f"it unpacks to more than {format_size(self._limit)}, like a decompression bomb; "
                f"the limit is {MAX_GROWTH} times its packed size, and {format_size(MAX_SIZE)}"
            )

    def add_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise BadImage(f"it has more than {MAX_ENTRIES:,} files, which is the limit")
        self.spend(ENTRY_COST)
