"""The `landlock` back end against sandlock, which is built the same way, under the same limits."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial

import ringfence
from benchmarks.peers import SYSTEM
from benchmarks.timing import Row, Skipped, paced, sustained

MEMORY, PROCESSES, OPEN_FILES = 512, 64, 1024
FILES = """
import os, shutil
for folder in range(20):
    os.makedirs(f"tree/{folder}")
    for name in range(100):
        with open(f"tree/{folder}/{name}", "w") as file:
            file.write("text")
for _ in range(3):
    for folder, _, names in os.walk("tree"):
        for name in names:
            os.stat(path := f"{folder}/{name}")
            open(path).close()
shutil.rmtree("tree")
"""
WORK = {
    "landlock: make, read, remove 2,000 files": ["/usr/bin/python3", "-I", "-c", FILES],
    "landlock: run 300 programs": ["/bin/sh", "-c", "for n in $(seq 300); do /bin/true; done"],
}


def rows() -> Iterator[Row]:
    try:
        import sandlock
    except ImportError:
        raise Skipped("install the bench extra") from None
    policy = ringfence.Policy(
        backend="landlock", memory=f"{MEMORY}MiB", processes=PROCESSES, open_files=OPEN_FILES
    )
    with tempfile.TemporaryDirectory() as folder:
        peer = sandlock.Sandbox(
            fs_readable=[*SYSTEM, "/proc", "/dev"],
            fs_writable=[folder],
            cwd=folder,
            max_memory=f"{MEMORY}M",
            max_processes=PROCESSES,
            max_open_files=OPEN_FILES,
            clean_env=True,
            env={"PATH": os.defpath, "LANG": "C.UTF-8"},
        )

        def theirs(command: list[str]) -> None:
            if not (result := peer.run(command, timeout=60)).success:
                raise RuntimeError(result.stderr)

        def contenders(command: list[str]) -> dict[str, partial[object]]:
            ours = partial(lambda: ringfence.run(command, policy).check())
            return {"ringfence": ours, "sandlock": partial(theirs, command)}

        start = contenders([shutil.which("true") or "true"])
        start["ringfence"]()  # Starts the fork server, which a process does once.
        yield Row('landlock: run(["true"]), sustained', sustained(start), 1.0)
        yield Row('landlock: run(["true"]), paced', paced(start), 1.0)
        for title, command in WORK.items():
            yield Row(title, paced(contenders(command), rounds=8), 1.0)
