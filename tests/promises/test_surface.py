import leftovers
import pytest
from promises import surface

NEEDS = {"HTTP routes": ("starlette", "prometheus_client"), "MCP tools": ("mcp",)}
BROKEN = """These promises were removed or changed, which breaks users' programs:
{}
Restore them. If a line only gained something optional, delete the old one from
tests/promises/surface.txt by hand, and run `python tests/promises/surface.py`."""
ADDED = """These are new, and once released they are kept for good:
{}
If users need them, record them with `python tests/promises/surface.py`. If not, make them private."""


@pytest.mark.parametrize("title", surface.SECTIONS)
def test_the_public_surface_is_as_recorded(title):
    leftovers.require(*NEEDS.get(title, ()))
    now, promised = surface.current(title), surface.recorded()[title]
    gone = [line for line in promised if line not in now]
    new = [line for line in now if line not in promised]
    complaints = [
        how.format("\n".join(lines)) for how, lines in ((BROKEN, gone), (ADDED, new)) if lines
    ]
    if complaints:
        pytest.fail("\n\n".join(complaints), pytrace=False)
