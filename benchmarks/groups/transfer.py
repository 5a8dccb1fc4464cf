"""Bytes in and out of a sandbox, against a plain pipe. A quarter of its speed is 4x its time."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Row, paced
from ringfence import Sandbox

MEBIBYTES = 256
ZEROS = ["dd", "if=/dev/zero", "bs=1M", f"count={MEBIBYTES}", "status=none"]


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(prefix="ringfence-bench-") as folder,
        Sandbox(disk="2GiB", memory="1GiB") as box,
    ):
        source, copy = Path(folder, "source"), Path(folder, "copy")
        source.write_bytes(os.urandom(2**20) * MEBIBYTES)  # Not zeros, which could be skipped.
        file_through_pipe = partial(_copy_through_pipe, source, copy)
        for title, ours, plain in (
            ("output", partial(_stream, box), _stream_through_pipe),
            ("upload", partial(box.files.upload, source, "file"), file_through_pipe),
            ("download", partial(box.files.download, "file", copy), file_through_pipe),
        ):
            timings = paced({"ringfence": ours, "a plain pipe": plain}, rounds=6)
            yield Row(f"{title}, {MEBIBYTES} MiB", timings, target=4.0)


def _stream(box: Sandbox) -> None:
    process = box.spawn(ZEROS)
    if (size := sum(len(data) for _, data in process.chunks())) != MEBIBYTES << 20:
        raise RuntimeError(f"{size} bytes came out")
    process.wait().check()


def _stream_through_pipe() -> None:
    with subprocess.Popen(ZEROS, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout.read(2**16):
            pass


def _copy_through_pipe(source: Path, copy: Path) -> None:
    subprocess.run(["sh", "-c", 'cat "$1" | cat > "$2"', "sh", source, copy], check=True)
