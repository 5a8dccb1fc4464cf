"""A missing program skips its tests, whatever it is called."""

import leftovers
import pytest


@pytest.mark.parametrize("name", ["absent-program", "absent.tiny", "os.tiny", "cases"])
def test_what_is_missing_skips_but_fails_in_ci(name, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    leftovers.require("sh", "json")
    with pytest.raises(pytest.skip.Exception, match=f"{name} is not installed"):
        leftovers.require("sh", name)
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception):
        leftovers.require(name)
