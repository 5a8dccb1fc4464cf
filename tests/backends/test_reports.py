"""Usage reports come from inside a sandbox, so their parser must take any bytes."""

import math

import pytest

from ringfence import SandboxError
from ringfence.backends.reports import SIZE, Report, parse


def test_every_field_arrives_as_it_was_sent():
    sent = Report(b"s", 1.5, 0.25, 3, 4, 5, 6, 7, 8, 9, 10, True, False, True)
    assert parse(sent.pack()) == sent


@pytest.mark.parametrize("size", [0, 1, SIZE - 1, SIZE + 1, 2 * SIZE])
def test_any_other_size_is_damage(size):
    with pytest.raises(SandboxError, match="damaged"):
        parse(bytes(size))


@pytest.mark.parametrize("byte", [b"\x7f", b"\x80", b"\xff"])
def test_no_figure_can_be_negative_or_not_a_number(byte):
    assert all(0 <= figure < math.inf for figure in parse(byte * SIZE)[1:])
