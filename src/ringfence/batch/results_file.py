"""The results file, which is also all the state that resuming needs.

Results are appended in the jobs' order, each with a digest of its job. So the file always
answers the first so many jobs, and resuming rests on neither ids nor memory.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringfence.batch.jobs_file import Line
from ringfence.errors import PolicyError
from ringfence.result import Result

VERSION = 1

_OPENING = b'{"version":'


class ResultsFile:
    """An open results file that no other batch can write."""

    def __init__(self, descriptor: int, name: str, resumable: bool) -> None:
        self._descriptor = descriptor
        self._name = name
        self._resumable = resumable

    def resume(self, lines: Iterator[Line]) -> Iterator[dict[str, Any]]:
        """Yield the results already there, taking the job of each from `lines`."""
        if not self._resumable:
            return
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                    # Torn by a kill. Its job is the next in `lines`, and runs again.
                    os.ftruncate(self._descriptor, file.tell() - len(text))
                    return
                record = self._parse(number, text)
                line = next(lines, None)
                if line is None:
                    raise self._refusal(number, "is a result beyond the last job")
                if line.digest() != record["job"]:
                    raise self._refusal(
                        number, f"is the result of another job than the one on line {line.number}"
                    )
                yield record

    def append(self, line: Line, result: Result) -> dict[str, Any]:
        """Write one result, unbuffered, and return it as written."""
        record = {"version": VERSION, "line": line.number, "job": line.digest(), **result.to_dict()}
        if result.reason == "invalid":
            record["message"] = f"line {line.number}: {result.message}"
        # All ASCII, so that `cat` can't put a sandbox's control codes on a terminal.
        data = memoryview(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None
        return record

    def _parse(self, number: int, text: bytes) -> dict[str, Any]:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and text.endswith(b"\n"):
            if record.get("version", VERSION) != VERSION:
                raise self._refusal(number, f"is not in format {VERSION}, which this release has")
            if all(isinstance(record.get(key), str) for key in ("job", "reason", "message")):
                return record
        raise self._refusal(number, "is not a result of ringfence batch")

    def _refusal(self, number: int, problem: str) -> PolicyError:
        return PolicyError(
            f"can't resume: line {number} of {self._name} {problem}; "
            "name another results file, or delete this one to start again"
        )


@contextmanager
def open_results(path: str) -> Iterator[ResultsFile]:
    """Open or make the file, and hold it until the block ends or this process dies."""
    resumable = not os.path.exists(path) or stat.S_ISREG(os.stat(path).st_mode)
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND if resumable else os.O_WRONLY
    descriptor = os.open(path, flags, 0o666)
    try:
        if resumable:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PolicyError(
                    f"another batch is writing {path}; wait for it, or name another results file"
                ) from None
        yield ResultsFile(descriptor, path, resumable)
        if resumable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
