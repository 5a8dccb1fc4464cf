"""Stores paused sandboxes and snapshots across restarts, each as a JSON record and an archive."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from ringfence import state
from ringfence.errors import Unavailable
from ringfence.safefs import durable
from ringfence.server.e2b.schemas import Network

VERSION = 1


class Record(msgspec.Struct, kw_only=True):
    """All that is known of a sandbox or a snapshot, but for its files."""

    version: int = VERSION
    kind: Literal["sandbox", "snapshot"] = "sandbox"
    id: str = ""
    owner: str
    template: str
    token: str = ""
    env: dict[str, str] = {}
    metadata: dict[str, str] = {}
    network: Network = msgspec.field(default_factory=Network)
    memory_mb: int | None = None
    cpu_count: int | None = None
    auto_pause: bool = False
    auto_resume: bool = False
    retention: int | None = None
    idempotency: tuple[str, str] | None = None  # the client's key, and its request's digest
    created: float = 0.0
    started: float = 0.0
    ends: float = 0.0  # or when it was paused
    size: int = 0
    name: str | None = None  # of a snapshot
    source: str = ""  # the sandbox that a snapshot is of


class Store:
    """A record is written after its archive and removed before it, so none lacks its archive."""

    def __init__(self, name: str) -> None:
        self.folder = Path(state.state_folder(f"server/{name}.store"))
        self.lock = self.folder / "lock"
        self._held = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(
                f"a server named {name} is running already; stop it, or give this one a --name"
            ) from None
        os.pwrite(self._held, f"{os.getpid():<10}\n".encode(), 0)

    def files(self, record_id: str) -> Path:
        return self.folder / f"{record_id}.tar.gz"

    @contextlib.contextmanager
    def borrowed(self, record_id: str) -> Iterator[Path]:
        """A hard link to a record's archive, which survives the record's removal."""
        path = self.files(f"borrowed-{os.urandom(10).hex()}")
        try:
            os.link(self.files(record_id), path)
        except OSError:  # Not every file system has hard links.
            yield self.files(record_id)
            return
        try:
            yield path
        finally:
            path.unlink()

    def recover(self, warn: Callable[[str], object]) -> Iterator[Record]:
        """Yield the valid records, and remove the files that a crash left without one."""
        for path in sorted(self.folder.iterdir()):
            if path.suffix == ".json":
                try:
                    record = msgspec.json.decode(path.read_bytes(), type=Record)
                except (OSError, ValueError):
                    record = None
                if record and record.version == VERSION and self.files(record.id).is_file():
                    yield record
                else:
                    warn(f"{path} is damaged or of another version; it is left as it is")
            elif path.is_file() and path != self.lock and not self._is_recorded(path):
                path.unlink()

    def _is_recorded(self, path: Path) -> bool:
        return (self.folder / path.name.replace(".tar.gz", ".json")).exists() and (
            path.name.endswith(".tar.gz")
        )

    def write(self, record: Record) -> None:
        draft = self.folder / f"{record.id}.draft"
        with open(draft, "wb", opener=lambda name, how: os.open(name, how, 0o600)) as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(draft.with_suffix(".json"))
        durable.sync_folder(str(self.folder))

    def remove(self, record_id: str) -> None:
        for suffix in (".json", ".tar.gz", ".draft"):
            (self.folder / f"{record_id}{suffix}").unlink(missing_ok=True)
