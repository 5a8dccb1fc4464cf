import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import PolicyError
from ringfence.policy import format_size, format_time
from ringfence.policy.kinds import parse_size, parse_time

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("text", ["256MiB", "256 MB", "256m", " 256Mi ", "0.25G", "268435456"])
def test_size_suffixes_are_binary_in_any_case(text):
    assert parse_size(text) == 256 * 2**20


@pytest.mark.parametrize("text", ["", "MiB", "256 potatoes", "1,024", "1.5", "1e3", "1g1m", "٣"])
def test_an_unclear_size_is_refused_with_an_example(text):
    with pytest.raises(PolicyError, match=r'not a size; write it like "256MiB"|add a unit'):
        parse_size(text)


@pytest.mark.parametrize("text", ["90", "90s", "1m30s", "1m 30s", "1.5 minutes", "90000MS"])
def test_times_are_read_as_people_write_them(text):
    assert parse_time(text) == 90.0


@pytest.mark.parametrize("text", ["", "s", "1m30", "30s1m", "1m1m", "1:30", "5 moons", "nan"])
def test_an_unclear_time_is_refused_with_an_example(text):
    with pytest.raises(PolicyError, match="is not a time; write it like"):
        parse_time(text)


def test_messages_show_round_units():
    assert [format_size(n) for n in (0, 1000, 100 * 2**20, 3 * 2**29)] == (
        ["0B", "1000B", "100MiB", "1.5GiB"]
    )
    assert [format_time(s) for s in (0, 0.5, 60, 150, 3600)] == (
        ["0s", "500ms", "60s", "2m30s", "1h"]
    )


@quick
@given(st.integers(0, 2**40), st.integers(1, 4), st.sampled_from(["", "b", "iB"]), st.booleans())
def test_whole_sizes_are_exact(number, power, ending, upper):
    text = f"{number}{' kmgt'[power]}{ending}"
    assert parse_size(text.upper() if upper else text) == number * 1024**power


@quick
@given(st.integers(1, 2**62))
def test_a_shown_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@quick
@given(st.integers(1, 10**10))
def test_a_shown_time_reads_back_to_the_millisecond(milliseconds):
    assert parse_time(format_time(milliseconds / 1000)) == milliseconds / 1000


@quick
@given(st.text("0123456789. -kmgibsdh\n") | st.text(), st.sampled_from([parse_size, parse_time]))
def test_any_text_gives_a_number_or_a_printable_error(text, parse):
    try:
        assert parse(text) >= 0
    except PolicyError as error:
        assert str(error).isprintable()
