"""Reading a jobs file, one line at a time, however it was saved."""

import gzip
import hashlib
import io
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ringfence.errors import PolicyError
from ringfence.policy.file import refuse_joined_paths
from ringfence.policy.text import detect_encoding
from ringfence.policy.values import quote, spell

MAX_LINE = 16 << 20  # Characters. It bounds memory, whatever the file holds.


@dataclass(frozen=True, slots=True)
class Line:
    """A line that isn't blank. Of one that is too long, `text` is the start."""

    number: int
    text: str
    too_long: bool = False

    def digest(self) -> str:
        """What tells this job from others, whatever the file's encoding and line ends."""
        data = self.text.encode(errors="surrogatepass")
        return hashlib.blake2b(data, digest_size=8).hexdigest()

    def job(self) -> object:
        """The job, or the `PolicyError` that says why this line isn't one."""
        if self.too_long:
            return PolicyError(f"longer than {MAX_LINE:,} characters; give big inputs with read")
        try:
            self.text.encode()
            return _respelt(_DECODER.decode(self.text))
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
                # Files that were joined have a byte-order mark at each seam.
                if (kept := line.lstrip("\ufeff").strip()) or rest is not line:
                    yield Line(number, kept, too_long=rest is not line)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise PolicyError(f"{name} can't be read past line {number}: {error}") from None


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    encoding, _ = detect_encoding(stream.peek(4)[:4])
    # Bad bytes become lone surrogates, so that they spoil their own line only.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors)


def _respelt(job: object) -> object:
    """A job's keys, and its policy's, are read as a policy file's are."""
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
    """An id comes back in the results, which must stay JSON."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{quote(text)} is not a number that JSON has; write null for none")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
