"""Every fuzz target, without atheris: on its seeds, its findings, and seeded damage to both."""

import random

import leftovers
import pytest
import serving

import fuzz


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(data) + 1)
        data[place : place + chance.choice([0, 1, 1, 4])] = chance.randbytes(
            chance.choice([0, 1, 1, 4])
        )
    return bytes(data)


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_target_holds(name):
    if name == "framing":
        serving.require("starlette", "python_multipart")
    check, inputs, chance = fuzz.load(name).check, fuzz.inputs(name), random.Random(name)
    assert inputs
    for data in [*inputs, b"", *(damaged(chance.choice(inputs), chance) for _ in range(100))]:
        check(data)


def test_the_guests_seeds_are_answers_that_the_host_takes(tmp_path):
    """Otherwise damage to them would never get past the first check."""
    leftovers.require("deno")
    target = fuzz.load("guest")
    answers = {}
    for name, seed in zip(target.CALLS, target.seeds(), strict=True):
        (tmp_path / name).mkdir()
        try:
            answers[name] = target.call(seed, tmp_path / name)
        except OSError as error:
            answers[name] = error
    assert [answers[name].exit_code for name in ("run", "shell", "cell", "spawn")] == [1, 3, 1, 0]
    assert answers["cell"].displays[0]["image/png"] == bytes(3)
    assert (answers["read"], answers["list"], answers["move"]) == (b"text", ["a", "b"], None)
    assert (answers["write"].errno, answers["stat"].size) == (28, 1)
    assert (tmp_path / "download/out/d/a").read_text() == "hello" and answers["snapshot"].is_file()
    assert answers["collect"].files == {"a": b"hi"}
    assert answers["javascript"].denials[0].target == "/a"
