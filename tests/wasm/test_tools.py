"""The gate's tools, called from wasm."""

import pytest

from ringfence import Gate, Sandbox


@pytest.fixture
def gate():
    gate = Gate()
    gate.tool(name="search")(lambda query: [query] * 2)
    gate.tool(name="send")(lambda text: {}[text])
    return gate


def test_a_tool_can_be_called_from_a_script_and_a_cell(gate):
    code = "from ringfence_tools import search; print(search('é' * 50_000) == ['é' * 50_000] * 2)"
    with Sandbox(isolation="wasm", grant=gate.grant(["search"])) as box:
        assert box.run_code(code).stdout == box.run_cell(code).stdout == "True\n"


def test_a_failure_and_a_refusal_are_exceptions_inside(gate):
    code = "from ringfence_tools import send; send('x')"
    with Sandbox(isolation="wasm", grant=gate.grant(["send"])) as box:
        assert "ToolError: KeyError" in box.run_code(code).stderr
    with Sandbox(isolation="wasm", grant=gate.grant(["search"])) as box:
        refused = box.run_code(code)
    assert "ringfence_tools.Denied" in refused.stderr and refused.denials[0].kind == "tool"
