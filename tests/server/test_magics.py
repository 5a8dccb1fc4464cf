import pytest
import serving

from ringfence import PolicyError

serving.require("starlette")

from ringfence.server.e2b.contexts.magics import translate  # noqa: E402


@pytest.mark.parametrize(
    "code",
    [
        "x = '''\n!ls\n%pip'''",
        'x = """a\\"""\n!ls"""',
        "x = (1\n%2, 1\n!= 2)",
        "x = 5 \\\n%y",
        "x = '= !ls' # = !ls",
    ],
)
def test_python_that_only_looks_like_a_notebook_line_is_left_alone(code):
    assert translate(code) == (code, [])


def test_lines_keep_their_numbers_and_commands_are_listed():
    cell = translate("# it's (\n!echo it's \\\n  (long\nif '[':\n  %pip list\nlast")
    assert cell.commands == ["echo it's \\\n  (long", "pip list"]
    assert cell.code.splitlines()[5] == "last"
    compile(cell.code, "cell", "exec")


def test_a_cell_cannot_grow_without_limit():
    assert len(translate("!a\n" * 1000).commands) == 1000
    with pytest.raises(PolicyError, match="can have 1000"):
        translate("!a\n" * 1001)
