"""Takes an upload apart into a spool, so that one that fails on its way replaces no file.

All of this may block, so it is for a thread.
"""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ringfence.guest.files import records
from ringfence.policy import format_size
from ringfence.server.errors import HttpError

MAX_PARTS = 4096
MAX_PART_HEADERS = 16 << 10
_STEP = 1 << 20


@dataclass
class Part:
    name: str
    size: int = 0


class Upload:
    """Its size, once decompressed, is held to the server's `limit` and the sandbox's `disk`."""

    def __init__(self, content_type: str, encoding: str, limit: int, disk: int | None) -> None:
        if encoding not in ("identity", "gzip"):
            raise HttpError(415, "an upload's Content-Encoding can be only gzip")
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16) if encoding == "gzip" else None
        self._limit, self._disk = limit, disk
        self.size = 0
        self.parts: list[Part] = []
        kind, options = parse_options_header(content_type)
        self._form = None
        self._whole = kind.lower() != b"multipart/form-data"
        if self._whole:
            self.parts.append(Part(""))
        else:
            self._form = self._parser(options.get(b"boundary", b""))
        self._headers = bytearray()
        self._spool = tempfile.SpooledTemporaryFile(records.CHUNK)  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def feed(self, data: bytes) -> Iterator[int]:
        """Take `data` in steps of bounded work, giving the size so far after each."""
        try:
            for piece in self._inflated(data):
                self._grow(len(piece))
                if self._form:
                    self._form.write(piece)
                else:
                    self._keep(piece)
                yield self.size
        except zlib.error:
            raise HttpError(400, "the upload is no valid gzip") from None
        except FormParserError:
            raise HttpError(400, "the upload is no valid multipart form") from None
        except OSError:
            raise HttpError(507, "the server has no room for the upload; try again") from None

    def finish(self) -> None:
        if not self._whole or (self._inflater and not self._inflater.eof):
            raise HttpError(400, "the upload ends too soon")
        if not self.parts:
            raise HttpError(400, "the form has no part named `file`")

    def as_records(self, paths: list[str]) -> Iterator[bytes]:
        self._spool.seek(0)
        for path, part in zip(paths, self.parts, strict=True):
            yield records.Entry(records.TEXT, path, size=part.size).pack()
            for start in range(0, part.size, records.CHUNK):
                yield self._spool.read(min(records.CHUNK, part.size - start))

    def _grow(self, more: int) -> None:
        self.size += more
        if self.size > self._limit:
            raise HttpError(413, f"the upload is over the limit of {format_size(self._limit)}")
        if self._disk is not None and self.size > self._disk:
            raise HttpError(507, f"the upload is over `disk`, which is {format_size(self._disk)}")

    def _inflated(self, data: bytes) -> Iterator[bytes]:
        if not self._inflater:
            yield data
            return
        while piece := self._inflater.decompress(data, _STEP):
            yield piece
            data = self._inflater.unconsumed_tail
        if self._inflater.unused_data:
            raise HttpError(400, "the upload goes on after the end of its gzip")

    def _keep(self, data: bytes) -> None:
        self._spool.write(data)
        self.parts[-1].size += len(data)

    def _parser(self, boundary: bytes) -> MultipartParser:
        if not 0 < len(boundary) <= 70:
            raise HttpError(400, "the form's boundary must have 1 to 70 characters")
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._on_header(b"\n", 0, 1),
                "on_headers_finished": self._on_part,
                "on_part_data": lambda data, start, end: self._keep(data[start:end]),
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > MAX_PART_HEADERS:
            raise HttpError(400, f"a part's headers are over {MAX_PART_HEADERS} bytes")

    def _on_part(self) -> None:
        if len(self.parts) >= MAX_PARTS:
            raise HttpError(413, f"an upload has at most {MAX_PARTS} files; send several")
        name, options = b"content-disposition", {}
        for line in bytes(self._headers).split(b"\n"):
            if line.lower().startswith(name):
                options = parse_options_header(line[len(name) :])[1]
        self._headers.clear()
        if options.get(b"name") != b"file":
            raise HttpError(400, "each part of the form must be named `file`")
        try:
            self.parts.append(Part(options.get(b"filename", b"").decode()))
        except UnicodeError:
            raise HttpError(400, "a part's file name is not UTF-8") from None

    def _on_end(self) -> None:
        self._whole = True
