"""Take each protection of `native` away in turn, and see that a test fails for it.

    sudo python tests/hostile/protections.py [--share N] [WORD...]

It takes all, or those with a WORD in their name. `--share` takes one in N of those, which
RINGFENCE_TEST_ROTATION picks.

`removals/*.toml` has each one's edit, and the test or `ringfence verify` probe that sees it, which
must aim only at canaries of its own. The edits go to a copy of the source, which covers the real
one inside new namespaces. There the root file system is read-only and the only network is loopback.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

import ringfence
from ringfence.linux import calls

HERE = Path(__file__).resolve().parent
PACKAGE = Path(ringfence.__file__).parent
_UNSHARE = "unshare --pid --fork --kill-child --mount --mount-proc --net --ipc --uts".split()
_PYTEST = "-m pytest -q -x -rf --tb=line -p no:cacheprovider -p pytest_timeout --backend native"
_PROBE = """
import sys
from ringfence import Policy, verify
probes = [probe for probe in verify.PROBES if probe.name == sys.argv[1]]
[outcome] = verify.verify(Policy(backend="native"), probes).outcomes
print(outcome.status, "-", outcome.detail)
"""


class Protection(NamedTuple):
    name: str
    seen_by: str  # a probe's name, or a test's path beneath tests/
    edits: list[tuple[str, str, str]]  # a file, text that is in it once, and what replaces that

    def applied(self, package: Path) -> dict[Path, str]:
        """The edited files."""
        texts: dict[Path, str] = {}
        for name, old, new in self.edits:
            text = texts.get(package / name) or (package / name).read_text()
            if (count := text.count(old)) != 1:
                raise LookupError(f"{name} has {old!r} {count} times; update its row in removals/")
            texts[package / name] = text.replace(old, new)
        return texts


def table() -> list[Protection]:
    tables = [tomllib.loads(path.read_text()) for path in sorted(HERE.glob("removals/*.toml"))]
    return [Protection(name, **row) for rows in tables for name, row in rows.items()]


def look(seen_by: str) -> tuple[str, str]:
    """Whether it "passed" or "failed", and its words. A sandbox that can't start is neither."""
    is_test = "::" in seen_by
    arguments = [*_PYTEST.split(), f"tests/{seen_by}"] if is_test else ["-c", _PROBE, seen_by]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=HERE.parents[1], capture_output=True, text=True
    )
    lines = (done.stdout or done.stderr).strip().splitlines() or [""]
    if not is_test:
        return lines[-1].partition(" - ")[::2]
    failures = [line.partition(" - ")[2] for line in lines if line.startswith("FAILED")]
    if failures:
        return "failed", failures[0]
    return "passed" if done.returncode == 0 and "skipped" not in lines[-1] else "broken", lines[-1]


def without(protection: Protection) -> tuple[str, str]:
    edited = protection.applied(PACKAGE)
    originals = {path: path.read_text() for path in edited}
    try:
        write(edited)
        return look(protection.seen_by)
    finally:
        write(originals)


def write(texts: dict[Path, str]) -> None:
    for path, text in texts.items():
        path.write_text(text)
        Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


def isolate(folder: Path) -> None:
    subprocess.run(["mount", "--bind", folder, folder], check=True)
    shutil.copytree(PACKAGE, folder / "source")
    subprocess.run(["mount", "--bind", folder / "source", PACKAGE], check=True)
    calls.restrict_tree(os.open("/", os.O_PATH), calls.ATTR_RDONLY, deep=False)
    subprocess.run("PATH=$PATH:/usr/sbin ip link set lo up", shell=True, check=True)
    for name in ("HOME", "TMPDIR"):
        (folder / name).mkdir()
        os.environ[name] = str(folder / name)
    for name in ("CI", "XDG_STATE_HOME", "XDG_CACHE_HOME", "PYTEST_ADDOPTS"):
        os.environ.pop(name, None)
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "400"}
    os.environ["RINGFENCE_TEST_RERUNS"] = "0"


def inside(folder: Path, words: list[str], share: int) -> int:
    isolate(folder)
    chosen = [each for each in table() if not words or any(word in each.name for word in words)]
    chosen = chosen[int(os.environ.get("RINGFENCE_TEST_ROTATION", 0)) % share :: share]
    controls: dict[str, tuple[str, str]] = {}
    missed = 0
    for protection in chosen:
        seen_by = protection.seen_by
        controls[seen_by] = status, said = controls.get(seen_by) or look(seen_by)
        if status == "passed":
            status, said = without(protection)
        else:
            status = "no control"
        missed += status != "failed"
        verdict = "seen" if status == "failed" else f"MISSED ({status})"
        print(f"{verdict}: {protection.name}\n    {seen_by}: {said[:150]}", flush=True)
    print(f"{len(chosen) - missed} of {len(chosen)} seen")
    return bool(missed)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--share", type=int, default=1, metavar="N")
    parser.add_argument("words", nargs="*", metavar="WORD")
    options = parser.parse_args()
    if os.getpid() == 1 and options.inside:
        return inside(options.inside, options.words, options.share)
    if os.geteuid():
        sys.exit("run it as root: some of the protections are a root caller's")
    with tempfile.TemporaryDirectory(prefix="without-") as folder:
        os.chmod(folder, 0o755)
        argv = [*_UNSHARE, sys.executable, __file__, "--inside", folder, *sys.argv[1:]]
        return subprocess.run(argv).returncode


if __name__ == "__main__":
    sys.exit(main())
