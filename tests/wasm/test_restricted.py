"""Restricted code on an interpreter of another version, which has no RestrictedPython."""

import os

import pytest

from ringfence import Denied, Sandbox

if not os.environ.get("CI"):
    pytest.importorskip("RestrictedPython")


def test_scripts_and_cells_are_restricted():
    with Sandbox(isolation="wasm", restricted=True, allow_imports=["json"]) as box:
        result = box.run_code("import json\nprint(json.dumps([1]))\njson.codecs")
        assert (result.backend, result.stdout) == ("wasm", "[1]\n")
        assert "line 3" in result.stderr and "can't reach 'codecs'" in result.stderr
        assert box.run_cell("class A: n = 1\nA.n += 1").ok
        assert box.run_cell("A.n").value == "2"
        assert "restricted" in box.run_cell("getattr(A, '__mro__')").error.message
        with pytest.raises(Denied, match=r"eval \(line 1\)"):
            box.run_code("eval('1')")
