"""Compiling and walking files in `write` mode, against the same work in the same folder outside."""

import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Row, Skipped, paced
from benchmarks.trees import LARGE, project
from ringfence import Policy, Sandbox

UNITS = 16
# Each takes about a second, so that the cost of one call is lost in it.
WORK = {
    f"compile {UNITS} C files": "cd src && cc -O2 -fPIC -c *.c && cc -shared -o all.so *.o",
    f"walk and stat {LARGE:,} files, 8 times": "for n in $(seq 8); do find . -size +1G; done",
}
HEADERS = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string", "math"))
FUNCTION = """
long mix_{name}(const char *text) {{
    long sum = {seed};
    for (size_t i = 0; i < strlen(text); i++) sum = sum * 31 + (text[i] ^ {seed});
    return printf("%ld", sum);
}}
"""


def rows() -> Iterator[Row]:
    if not shutil.which("cc"):
        raise Skipped("install a C compiler")
    with project(LARGE) as top:
        _write_sources(top / "src")
        with Sandbox(Policy.preset("dev"), workspace=top) as box:
            # The same variables on both sides, as the locale alone changes these programs' speed.
            listing = box.run(["env", "-0"]).check().stdout
            env = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
            for title, line in WORK.items():
                contenders = {
                    "ringfence": lambda line=line: box.run(line).check(),
                    "unsandboxed": partial(_outside, line, top, env),
                }
                yield Row(title, paced(contenders, rounds=8), target=1.05)


def _write_sources(folder: Path) -> None:
    folder.mkdir()
    for unit in range(UNITS):
        functions = (FUNCTION.format(name=f"{unit}_{seed}", seed=seed) for seed in range(20))
        (folder / f"{unit}.c").write_text(HEADERS + "".join(functions))


def _outside(line: str, folder: Path, env: dict[str, str]) -> None:
    subprocess.run(["bash", "-c", line], cwd=folder, env=env, capture_output=True, check=True)
