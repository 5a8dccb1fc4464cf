"""Follows each page of the manual as a reader would, in a new folder and home, with no network."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import manual
import pytest
from leftovers import require

from ringfence import Policy

# What an example needs beyond the core, by a word that gives it away.
NEEDS = {
    "curl ": "curl",
    "git ": "git",
    "jq ": "jq",
    "openssl ": "openssl",
    "ringfence serve": "uvicorn",
    "e2b_code_interpreter": "e2b_code_interpreter",
    'language="ts"': "deno",
    "restricted=True": "RestrictedPython",
}
# A page with a limit of a few seconds, or a wait for something to start, depends on the clock.
SHORT_LIMIT = re.compile(
    r"""(timeout|lifetime|cpu.time)["=: ]+[0-3]\b|sleep[ (]|ringfence verify"""
)
# Blocks that follow each other share an interpreter, and each has a file for what it prints.
INTERPRETER = """
import os, sys
names = {"__name__": "__main__"}
for path in sys.argv[1:]:
    with open(path + ".out", "w") as out, open(path) as code:
        os.dup2(out.fileno(), 1), os.dup2(out.fileno(), 2)
        source = code.read()
    exec(compile(source, path, "exec"), names)
    sys.stdout.flush()
"""


def is_policy(block):
    return block.language == "toml" and "[project" not in block.text


def steps_of(page):
    return [block for block in manual.blocks(page) if block.runs or block.file or is_policy(block)]


def script(steps, folder):
    """One shell for the page, so that its folder, variables and background jobs last."""
    lines = ["set -e -o pipefail", "trap 'set +e; kill $(jobs -p) 2>/dev/null; wait' EXIT"]
    for is_python, group in itertools.groupby(steps, lambda s: s.runs and s.language == "python"):
        paths = {block: shlex.quote(str(folder / str(block.line))) for block in group}
        if is_python:
            lines.append(f"python -c {shlex.quote(INTERPRETER)} {' '.join(paths.values())}")
            continue
        for block, path in paths.items():
            if not block.runs:
                lines.append(f"cp {path} {block.file or f'{block.line}.toml'}")
            elif block.output is None:
                lines.append(f". {path} >{path}.out 2>&1")
            else:  # It may be there to show a failure, and what it prints decides.
                lines.append(f". {path} >{path}.out 2>&1 || true")
    return "\n".join(lines)


def offline():
    """A command prefix for a network that has only loopback. An ordinary user stays one."""
    unshare, shed = ["unshare", "--net"], ""
    if os.getuid() != 0:
        unshare += ["--map-current-user", "--keep-caps"]
        shed = "setpriv --inh-caps=-all --ambient-caps=-all"
    return [*unshare, "sh", "-c", f'ip link set lo up && exec {shed} "$@"', "sh"]


def follow(steps, tmp_path):
    """The status of the page's shell, and what each block that it reached printed."""
    folder, home = tmp_path / "blocks", tmp_path / "home"
    folder.mkdir()
    (home / "work").mkdir(parents=True)
    for block in steps:
        (folder / str(block.line)).write_text(block.text)
    programs = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin"
    env = {"HOME": str(home), "PATH": programs, "LANG": "C.UTF-8"}
    env |= {name: os.environ[name] for name in ("DOCKER_HOST", "CONTAINER_HOST")}
    env |= {"RINGFENCE_VM_ACCEL": "tcg"}
    argv = [*offline(), "bash", "-c", script(steps, folder)]
    with subprocess.Popen(
        argv, cwd=home / "work", env=env, stdin=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        try:
            shell.wait(100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    outputs = {block: folder / f"{block.line}.out" for block in steps}
    return shell.returncode, {b: out.read_text() for b, out in outputs.items() if out.exists()}


def matches(stated, printed):
    """In a stated output, `…` stands for any text within a line."""
    # A warning at 80% of a limit comes only if the monitor looks in time.
    printed = re.sub(r"(?m)^ringfence: warning: nearing .*\n", "", printed)
    pattern = ".*".join(map(re.escape, stated.rstrip().split("…")))
    return re.fullmatch(pattern, printed.rstrip()) is not None


def as_case(page):
    is_timed = any(block.runs and SHORT_LIMIT.search(block.text) for block in steps_of(page))
    return pytest.param(page, id=manual.name_of(page), marks=[pytest.mark.timing] * is_timed)


@pytest.mark.once
@pytest.mark.parametrize("page", [as_case(page) for page in manual.PAGES if steps_of(page)])
def test_the_examples_run_and_print_what_the_page_says(page, backend, tmp_path, monkeypatch):
    steps = steps_of(page)
    text = "".join(block.text for block in steps)
    require("unshare", "ip", *(need for word, need in NEEDS.items() if word in text))
    status, printed = follow(steps, tmp_path)
    for block, output in printed.items():
        assert block.output is None or matches(block.output, output), (
            f"{page}:{block.line} printed:\n{output}"
        )
    assert status == 0, [f"{page}:{block.line}: {out}" for block, out in printed.items()][-1:]
    assert list(printed) == [block for block in steps if block.runs]
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for block in filter(is_policy, steps):
        name = Path(block.file or f"{block.line}.toml").name
        Policy.load(next((tmp_path / "home").rglob(name)))


@pytest.mark.parametrize(
    ("language", "text"),
    [("sh", "echo first; false; echo second"), ("python", "print('first'); 1/0")],
)
def test_a_block_that_fails_stops_its_page(language, text, tmp_path):
    require("unshare", "ip")
    steps = [manual.Block(1, language, text, None), manual.Block(2, "sh", "true", None)]
    status, printed = follow(steps, tmp_path)
    assert (status, list(printed)) == (1, steps[:1])
    assert "first" in printed[steps[0]]


def test_a_stated_output_must_be_all_that_is_printed():
    assert matches("kept as …, not applied\n", "kept as 1f2e, not applied\n")
    assert not matches("42\n", "42\nTraceback\n")
    assert not matches("…\n", "two\nlines\n")
