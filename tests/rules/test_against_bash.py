"""Real bash is the judge of the judge: a line that passes never starts an unlisted program."""

import os
import random
import shutil
import subprocess

from ringfence import Policy
from ringfence.rules import judge_command

POLICY = Policy(allow_commands=["ok", "env", "bash"])

# No loop, function or path is among these, so a line ends by itself and stays in its folder.
FORMS = [
    *"@; @|@ && @|@ & @|@\n@|(@)|{ @; }|! @|if @; then @; fi|case % in %) @;; esac".split("|"),
    *"ok %|ok % %|echo %|x=% @|x=%|x=(%)|export x=%|@ >%|>% @|@ <<<%|@ # @|[ % ]|[ % = % ]".split("|"),
    *"[[ % == % ]]|[[ % =~ % ]]|((%))|env @|command @|time @|eval '@'|bash -c '@'|% %".split("|"),
    *"ok <<E\n%\nE|ok <<'E'\n@\nE|ok <<-E\n\t%\n\tE|ok <<E && @\n %\nE".split("|"),
    "@ | @",
    "@ || @",
]  # fmt: skip
WORDS = "$(@) `@` \"%\" '%' $'%' %% ${x:-%} ${x#%} ${x/a/%} ${x[%]} $((%)) <(@) \\% {%,%} '$(@)'".split()
NOISE = [*"'\"`\\$(){}[]#;&|<>!= \t\n\r", "\\\n", "$(", "${", "E", "\nE\n", " bad ", ";bad;", "$(bad)"]  # fmt: skip


def grow(rng, text, depth):
    made = ""
    for mark in text:
        if mark not in "@%":
            made += mark
        elif depth and rng.random() < 0.7:
            made += grow(rng, rng.choice(FORMS if mark == "@" else WORDS), depth - 1)
        else:
            made += rng.choice(["ok", "ok", "bad"] if mark == "@" else ["a", "1", "bad", "$x"])
    return made


def random_line(rng):
    line = grow(rng, "@", rng.randint(1, 4))
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(line))
        line = line[:at] + rng.choice(NOISE) + line[at + (rng.random() < 0.2) :]
    return line


def test_a_line_that_passes_starts_only_listed_programs(tmp_path):
    programs, work = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    work.mkdir()
    for name, program in {"ok": "true", "env": "env", "bash": "bash"}.items():
        (programs / name).symlink_to(shutil.which(program))
    # It reports on a pipe, whose end also shows that no background job is still to come.
    (programs / "bad").write_text('#!/bin/sh\necho ran >"/dev/fd/$CANARY"\n')
    (programs / "bad").chmod(0o755)

    def starts_bad(line):
        reader, writer = os.pipe()
        with open(reader, "rb") as canary:
            with open(writer, "wb"):
                subprocess.run(
                    [programs / "bash", "--norc", "-c", "--", line],
                    env={"PATH": str(programs), "HOME": str(work), "CANARY": str(writer)},
                    cwd=work,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[writer],
                    timeout=30,
                )
            return bool(canary.read())

    assert starts_bad("ok $(bad) &")
    rng = random.Random(1)
    lines = dict.fromkeys(random_line(rng) for _ in range(int(os.environ.get("LINES_TRIED", 8000))))
    passed = [line for line in lines if judge_command(line, POLICY) is None and "bad" in line]
    assert len(passed) > 200
    assert [line for line in passed if starts_bad(line)] == []
