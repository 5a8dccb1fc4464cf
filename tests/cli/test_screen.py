import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.cli.terminal import Screen


def after(*chunks):
    screen = Screen()
    for chunk in chunks:
        screen.feed(chunk)
    return screen


def test_plain_text_needs_no_undoing():
    screen = after("£5 naïve\r\n".encode())
    assert (screen.undo(), screen.may_reply, screen.mid_line) == (b"", False, False)


def test_colours_get_no_reply_and_do_not_start_a_line():
    screen = after(b"\x1b[1;3", b"1mred\r\n\x1b[0m")
    assert (screen.may_reply, screen.mid_line) == (False, False)


@pytest.mark.parametrize(
    "question",
    [b"\x1b[6n", b"\x1b[\r6n", b"\x05", b"\x1bZ", b"\xc2\x9bc", b"\x1b]11;?\x07", b"\x1b[?1004h"],
)
def test_a_question_is_noticed_wherever_it_is_cut(question):
    assert all(after(question[:n], question[n:]).may_reply for n in range(len(question)))


@given(st.integers(0, 40), st.booleans())
def test_the_alternate_screen_is_left_only_if_it_is_showing(cut, left):
    output = b"a\x1b[?25;1049hb" + (b"\x1b[?1049l" if left else b"")
    assert (b"\x1b[?1049l" in after(output[:cut], output[cut:]).undo()) != left


def test_the_users_palette_is_reset_only_if_the_program_changed_it():
    assert b"\x1b]110" in after(b"\x1b]10;#000000\x07").undo()
    assert b"\x1b]110" not in after(b"\x1b]10;?\x07").undo()
