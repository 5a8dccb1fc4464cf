"""The caller's side of file jobs, which move files in and out as streams of records.

`guest/files` has the other side. A job's answers are hostile, so their size and the time spent
waiting for them are bounded.
"""

from __future__ import annotations

import errno
import io
import math
import os
import posixpath
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from ringfence import loop
from ringfence.errors import PolicyError, SandboxError
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.platform import portable
from ringfence.policy.kinds import quote
from ringfence.safefs import real_paths
from ringfence.sandbox import job_specs
from ringfence.sandbox.connection import Connection, Ending
from ringfence.sandbox.session import Session
from ringfence.waiting import Condition, offload
from ringfence.workspace.record_check import is_relative

if TYPE_CHECKING:
    from ringfence.plan.spec import FilesJob

Content: TypeAlias = str | bytes | os.PathLike[str]

STALL_TIME = 60.0  # seconds without progress, after which an operation is given up
# The limit on all of an operation's waiting, so that a trickle can't keep it going. It grows by a
# second for every `_SLOWEST_RATE` bytes moved.
SLOW_TIME, _SLOWEST_RATE = 900.0, 64 << 10
_WIND_UP_TIME = 10.0  # seconds that a cancelled write gets to finish or drop its file
MAX_COLLECTED = 100_000
_SMALL_CHUNK = 1 << 10
_MAX_KEEP_ALIVE = 1 << 16
_MAX_COMPLAINT = 2 * records.MAX_NAME


class Packed(bytes):
    """The records that `pack` made of a path on another machine, given in place of that path."""


def _spared(connection: Connection) -> dict[str, bool]:
    """The stand-ins in a copied workspace, for the guest's `safefs.folders.spared`."""
    if (
        connection.problem
        or not connection.blueprint.copies_files
        or (layer := connection.box.open_layer()) is None
    ):
        return {}
    if isinstance(layer, int):
        os.close(layer)
        return {}
    os.close(layer.fd)
    return dict.fromkeys(layer.stand_ins(), True)


def hidden_in(session: Session, top: str) -> list[str]:
    """The stand-ins for hidden paths beneath `top` in a copied workspace, relative to `top`."""
    connection, policy = session.connection, session.policy
    with loop.lock:
        spared = _spared(connection)
    granted = set(map(os.path.realpath, (*policy.read, *policy.write))) if spared else set()
    inside = posixpath.join(posixpath.normpath(posixpath.join(connection.cwd, top)), "")
    return [
        path.removeprefix(inside)
        for name, is_stand_in in spared.items()
        if is_stand_in and f"{connection.blueprint.cwd}/{name}" not in granted
        if (path := f"{connection.cwd}/{name}").startswith(inside)
    ]


class Operation:
    """A file job in the guest. Use it in `with`, which ends the job if it is left early."""

    def __init__(
        self,
        connection: Connection,
        operation: str,
        *arguments: object,
        seed: bool = False,
        whole: bool = False,
        hidden: Iterable[str] = (),
    ) -> None:
        """With `whole`, the job covers the whole workspace, and leaves its stand-ins alone."""
        self._condition = Condition()
        self._chunks: deque[bytes] = deque()
        self._complaint = b""
        self._ending: Ending | None = None
        self._problem = ""
        self._connection = connection
        self._writes_whole = operation in ("put", "store")
        self._wait_left = math.inf if operation == "watch" else SLOW_TIME
        with loop.lock:
            spec: FilesJob = {
                "kind": "files",
                "operation": operation,
                "arguments": arguments,
                "seed": seed,
                "spared": _spared(connection) if whole else dict.fromkeys(hidden, True),
            }
            self._job = connection.start(spec, self)

    def __enter__(self) -> Operation:
        return self

    def __exit__(self, *_: object) -> None:
        with loop.lock:
            self._job.send(wire.KILL)
            self._chunks = deque(maxlen=0)  # Discard any further output.

    def output(self, kind: int, data: bytes) -> None:
        if kind != wire.STDOUT:
            self._complaint = (self._complaint + data)[:_MAX_COMPLAINT]
        elif data:
            self._wait_left += len(data) / _SLOWEST_RATE
            if self._chunks and len(self._chunks[-1]) + len(data) < _SMALL_CHUNK:
                data = self._chunks.pop() + data  # A tiny chunk's overhead far exceeds its length.
            self._chunks.append(data)
            self._condition.notify_all()

    def measured(self, ending: Ending) -> None:
        raise wire.ProtocolError("a report that nobody asked for")

    def ended(self, ending: Ending | None, problem: str) -> None:
        self._ending, self._problem = ending, problem
        self._condition.notify_all()

    async def write(self, piece: bytes) -> bool:
        """Give the job more input. False if it takes no more; `finish` then says why."""
        job = self._job
        await self._until(job.condition, lambda: job.input_sent)
        with loop.lock:
            self._wait_left += len(piece) / _SLOWEST_RATE
            job.write(piece)
            return job.takes_input

    async def send(self, pieces: Iterator[bytes], *, from_disk: bool) -> None:
        """Give the job all of its input, and wait for its end."""

        def take() -> bytes | None:
            return next(pieces, None)

        try:
            while (piece := await offload(take, finish=True) if from_disk else take()) is not None:
                if not await self.write(piece):
                    break
            await self.finish()
        except GeneratorExit:
            raise
        except BaseException:
            if self._writes_whole:
                await self._wind_up()
            raise

    async def _wind_up(self) -> None:
        """End the input early and wait, so that the job removes its draft. A kill would leave
        it.
        """
        job, expired = self._job, []

        def expire() -> None:
            expired.append(True)
            self._condition.notify_all()

        with loop.lock:
            job.write(None)
            timer = loop.later(_WIND_UP_TIME, expire)
        try:
            await self._condition.until(lambda: expired or not job.running)
        finally:
            timer.cancel()

    async def finish(self) -> None:
        """End the input, and wait for a job whose only output is keep-alive bytes."""
        with loop.lock:
            self._job.write(None)
        if await self.answer(_MAX_KEEP_ALIVE) is None:
            raise SandboxError("the sandbox answered a file operation with nonsense")

    async def answer(self, limit: int) -> bytes | None:
        """The whole answer, or None if it is longer than `limit`."""
        held = io.BytesIO()
        while data := await self.receive():
            if held.tell() + len(data) > limit:
                return None
            held.write(data)
        return held.getvalue()

    async def pour(self, sink: Callable[[bytes], object]) -> None:
        """Hand each piece of the answer to `sink`, which may block."""

        def hand_over() -> None:
            while pieces:
                sink(pieces.popleft())

        pieces: deque[bytes] = deque()
        while data := await self.receive():
            pieces.append(data)
            with loop.lock:
                self._job.consumed(sum(map(len, self._chunks)))
                pieces += self._chunks
                self._chunks.clear()
            await offload(hand_over, finish=True)

    async def receive(self) -> bytes:
        """The next piece of the answer. At its end: nothing, or the operation's `OSError`."""
        await self._until(self._condition, lambda: self._chunks or not self._job.running)
        with loop.lock:
            if self._chunks:
                self._job.consumed(len(self._chunks[0]))
                return self._chunks.popleft()
        if self._ending is None:
            raise SandboxError(self._problem)
        if not self._ending.status:
            return b""
        number, *rest = self._complaint.split(b"\0")
        if not (len(rest) == 2 and number.isdigit() and len(number) <= 5):
            raise SandboxError(f"a file operation was cut short inside: {self._complaint[:200]!r}")
        text, name = map(os.fsdecode, rest)
        raise OSError(
            int(number), text if text in records.REASONS else os.strerror(int(number)), name
        )

    async def _until(self, condition: Condition, predicate: Callable[[], object]) -> None:
        with loop.lock:
            if predicate():
                return
            wait, since = min(STALL_TIME, self._wait_left), time.monotonic()
            timer = loop.later(wait, lambda: self._connection.fail("a file operation got stuck"))
        try:
            await condition.until(predicate)
        finally:
            timer.cancel()
            self._wait_left -= time.monotonic() - since


def check_files(files: object) -> dict[str, Content]:
    if not isinstance(files, Mapping):
        raise PolicyError('files: it must map names to contents, like {"a.txt": "text"}')
    checked = {}
    for name, content in files.items():
        name = _inside("files", name)
        if isinstance(content, os.PathLike):
            if not (os.path.isfile(content) or os.path.isdir(content)):
                raise PolicyError(
                    f"files: {os.fspath(content)!r} is no file or folder; check the path"
                )
        elif not isinstance(content, str | bytes | bytearray):
            kind = type(content).__name__
            raise PolicyError(f"files: {quote(name)} must be text, bytes or a Path, not {kind}")
        checked[name] = (
            job_specs.encode("files", content, nul=True) if isinstance(content, str) else content
        )
    return checked


def check_patterns(collect: object) -> list[str]:
    patterns = [collect] if isinstance(collect, str | os.PathLike) else collect
    if not isinstance(patterns, Iterable):
        raise PolicyError('collect: it must be a list of globs, like ["out/*.png"]')
    return [_inside("collect", pattern) for pattern in patterns]


def _inside(what: str, name: object) -> str:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    text = posixpath.normpath(portable.slashed(text)) if isinstance(text, str) else ""
    if not is_relative(text):
        raise PolicyError(
            f"{what}: {quote(name)} is not a path in the workspace; write it like 'a/b'"
        )
    return text


def pack(files: Mapping[str, Content], mode: int | None = None) -> Iterator[bytes]:
    """The records of `files`, in pieces of a useful size. `mode` is for those given as data."""
    return gather(
        piece for name, content in files.items() for piece in _records(name, content, mode)
    )


def gather(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with small pieces joined."""
    held = bytearray()
    for piece in pieces:
        if len(piece) >= records.CHUNK // 4:
            if held:
                yield bytes(held)
                held.clear()
            yield piece
            continue
        held += piece
        if len(held) >= records.CHUNK // 4:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def _records(name: str, content: Content, mode: int | None) -> Iterator[bytes]:
    if isinstance(content, os.PathLike):
        yield from _host_records(name, os.path.realpath(content))
        return
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    if not isinstance(data, Packed):
        kind = records.TEXT if mode is None else records.FILE
        yield Record(kind, name, mode or 0, len(data)).pack()
    for start in range(0, len(data), records.CHUNK):
        yield bytes(data[start : start + records.CHUNK])


def _host_records(name: str, path: str) -> Iterator[bytes]:
    """Links inside a folder go in as links, so that nothing outside it is read."""
    pending = [(name, path)]
    while pending:
        name, path = pending.pop()
        if len(os.fsencode(name)) > records.MAX_NAME:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
        found = real_paths.lstat(path)
        if portable.is_link(found):
            yield Record(
                records.LINK, name, link=portable.slashed(real_paths.readlink(path))
            ).pack()
        elif stat.S_ISDIR(found.st_mode):
            yield Record(records.FOLDER, name, found.st_mode).pack()
            with real_paths.scandir(path) as entries:
                pending += [(f"{name}/{each.name}", f"{path}/{each.name}") for each in entries]
        elif stat.S_ISREG(found.st_mode):
            with open(real_paths.open_file(path), "rb") as file:
                yield Record(records.FILE, name, found.st_mode, left := found.st_size).pack()
                while left:
                    if not (data := file.read(min(left, records.CHUNK))):
                        raise OSError(errno.EIO, records.SHRANK, path)
                    left -= len(data)
                    yield data


async def seed(session: Session, files: Mapping[str, Content]) -> None:
    """Put `files` in the workspace, even one that is read-only to the program."""
    disk = session.policy.disk
    space = (None if disk is None else disk - session.monitor.sample.disk, None)
    from_disk = any(isinstance(content, os.PathLike) for content in files.values())
    try:
        with Operation(session.connection, "put", space, seed=True) as operation:
            await operation.send(pack(files), from_disk=from_disk)
    except OSError as error:
        raise refusal("files", error) from None


def refusal(what: str, error: OSError) -> PolicyError:
    """Why the argument `what` could not be put in the workspace."""
    problem = error.strerror
    if problem not in records.REASONS:
        fix = {
            errno.ENOSPC: "raise `disk`",
            errno.EFBIG: "raise `disk`",
            errno.EROFS: 'use workspace_mode="overlay"',
        }.get(error.errno or 0, "check the name")
        problem = f"{problem}; {fix}"
    return PolicyError(f"{what}: {error.filename!r}: {problem}")


async def collect(
    connection: Connection, patterns: list[str], budget: int
) -> tuple[dict[str, bytes], bool]:
    """The files that match, and whether any was left out for not fitting in `budget`."""
    found: dict[str, bytearray] = {}
    reader, current, complete = records.Reader(), bytearray(), True
    last, entries_left = Record(records.FILE, ""), MAX_COLLECTED
    try:
        with Operation(connection, "collect", patterns, budget) as operation:
            while complete and (data := await operation.receive()):
                for item in reader.feed(data):
                    if not isinstance(item, Record):
                        current += item
                        continue
                    budget -= item.size + len(item.name)
                    entries_left -= 1
                    if budget < 0 or entries_left < 0 or not is_relative(item.name):
                        complete = False
                        break
                    found[item.name] = current = bytearray()
                    last = item
    except OSError:
        complete = False
    except wire.ProtocolError as error:
        raise SandboxError(f"the sandbox answered `collect` with {error}") from None
    if len(current) < last.size:
        del found[last.name]
        complete = False
    return {name: bytes(found.pop(name)) for name in list(found)}, not complete
