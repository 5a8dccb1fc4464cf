"""Runs a batch from a jobs file to a results file, and resumes one that was interrupted.

Results are appended in the jobs' order, each with a digest of its job. The results file thus always
answers a prefix of the jobs file, and is the only state that resuming needs.
"""

import fcntl
import gzip
import hashlib
import io
import json
import math
import os
import stat
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringfence.batch import results
from ringfence.errors import PolicyError
from ringfence.policy import Policy
from ringfence.policy.file import refuse_joined_paths
from ringfence.policy.kinds import quote, spell
from ringfence.result import Result
from ringfence.waiting import iterate

MAX_LINE = 16 << 20  # characters; this bounds memory, whatever the file holds
VERSION = 1
_OPENING = b'{"version":'


class Outcome(NamedTuple):
    """The fields of a line of the results file that the summary counts."""

    ok: bool
    reason: str
    message: str


@dataclass
class Summary:
    """Counts over the whole results file, including the results of an earlier run."""

    total: int = 0
    resumed: int = 0
    ok: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # The first message of each reason.

    def add(self, outcome: Outcome) -> None:
        self.total += 1
        self.ok += outcome.ok
        self.reasons[outcome.reason] += 1
        self.first.setdefault(outcome.reason, outcome.message)


@dataclass(frozen=True, slots=True)
class Line:
    """A non-blank line of a jobs file. If it is too long, `text` holds only its start."""

    number: int
    text: str
    too_long: bool = False

    def digest(self) -> str:
        """A hash of the job's text, which doesn't depend on the file's encoding or line ends."""
        data = self.text.encode(errors="surrogatepass")
        return hashlib.blake2b(data, digest_size=8).hexdigest()

    def job(self) -> object:
        """The job, or the `PolicyError` that says why this line isn't one."""
        if self.too_long:
            return PolicyError(f"longer than {MAX_LINE:,} characters; give big inputs with read")
        try:
            self.text.encode()
            return _normalised(_DECODER.decode(self.text))
        except UnicodeEncodeError:
            return PolicyError("this is not UTF-8 text; save the file as UTF-8")
        except json.JSONDecodeError as error:
            return PolicyError(
                f"not JSON ({error.msg}, column {error.colno}); write one job on each line"
            )
        except RecursionError:
            return PolicyError("nested too deeply to be a job")
        except ValueError as error:
            return PolicyError(str(error))


def read_lines(file: io.BufferedReader, name: str) -> Iterator[Line]:
    """The lines of an open jobs file, which may be a pipe and may be gzipped."""
    number = 0
    try:
        with _as_text(file) as text:
            while line := text.readline(MAX_LINE + 1):
                number += 1
                rest = line
                while len(rest) > MAX_LINE and not rest.endswith("\n"):
                    rest = text.readline(MAX_LINE + 1)
                # Concatenated files have a byte-order mark at the start of each part.
                if (kept := line.lstrip("\ufeff").strip()) or rest is not line:
                    yield Line(number, kept, too_long=rest is not line)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise PolicyError(f"{name} can't be read past line {number}: {error}") from None


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    encoding = json.detect_encoding(stream.peek(4)[:4])
    # Bad bytes become lone surrogates, so that they spoil their own line only.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors)


def _normalised(job: object) -> object:
    """Accept the same spellings of keys, in a job and its policy, as a policy file does."""
    if not isinstance(job, dict):
        return job
    job = _object((spell(key), value) for key, value in job.items())
    if isinstance(fields := job.get("policy"), dict):
        job["policy"] = _object((spell(key), value) for key, value in fields.items())
        refuse_joined_paths(job["policy"], ".")
    if isinstance(path := job.get("snapshot"), str):
        job["snapshot"] = os.path.expanduser(path)
    return job


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {quote(key)} is there twice; keep one")
        found[key] = value
    return found


def _finite(text: str) -> float:
    """Refuse NaN and infinity: a job's id is copied to the results, which must be valid JSON."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{quote(text)} is not a number that JSON has; write null for none")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


class ResultsFile:
    """An open results file that no other batch can write."""

    def __init__(self, descriptor: int, name: str, resumable: bool) -> None:
        self._descriptor = descriptor
        self._name = name
        self._resumable = resumable

    def resume(self, lines: Iterator[Line]) -> Iterator[Outcome]:
        """Yield the results already there, taking the job of each from `lines`."""
        if not self._resumable:
            return
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                    # A kill cut this line short. Its job is the next in `lines`, and runs again.
                    os.ftruncate(self._descriptor, file.tell() - len(text))
                    return
                digest, outcome = self._parse(number, text)
                line = next(lines, None)
                if line is None:
                    raise self._refusal(number, "is a result beyond the last job")
                if line.digest() != digest:
                    raise self._refusal(
                        number, f"is the result of another job than the one on line {line.number}"
                    )
                yield outcome

    def append(self, line: Line, result: Result) -> Outcome:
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
        return Outcome(result.ok, result.reason, record["message"])

    def _parse(self, number: int, text: bytes) -> tuple[str, Outcome]:
        """The digest of the job that a line answers, and that job's outcome."""
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and text.endswith(b"\n"):
            if record.get("version", VERSION) != VERSION:
                raise self._refusal(number, f"is not in format {VERSION}, which this release has")
            if all(isinstance(record.get(key), str) for key in ("job", "reason", "message")):
                outcome = Outcome(record.get("ok") is True, record["reason"], record["message"])
                return record["job"], outcome
        raise self._refusal(number, "is not a result of ringfence batch")

    def _refusal(self, number: int, problem: str) -> PolicyError:
        return PolicyError(
            f"can't resume: line {number} of {self._name} {problem}; "
            "name another results file, or delete this one to start again"
        )


@contextmanager
def open_results(path: str) -> Iterator[ResultsFile]:
    """Open or create the results file, and lock it until the block ends or this process dies."""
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


def run_file(
    jobs: io.BufferedReader,
    output: str,
    policy: Policy,
    workers: int | None,
    on_progress: Callable[[Summary], None],
    engine: str = "local",
) -> Summary:
    """Run the jobs that `output` has no result for yet, and append theirs."""
    summary = Summary()
    lines = read_lines(jobs, jobs.name)
    unanswered: deque[Line] = deque()

    def remaining() -> Iterator[object]:
        for line in lines:
            unanswered.append(line)
            yield line.job()

    with open_results(output) as file:
        for outcome in file.resume(lines):
            summary.add(outcome)
            summary.resumed += 1
            on_progress(summary)
        with closing(iterate(results(remaining(), policy, workers, engine))) as answers:
            for result in answers:
                summary.add(file.append(unanswered.popleft(), result))
                on_progress(summary)
    return summary
