import leftovers
import matrix
import pytest


@pytest.fixture(scope="session", autouse=True)
def built_python(state_home):
    leftovers.require("wasmtime", "componentize_py")
    return matrix.provide_wasm_python()
