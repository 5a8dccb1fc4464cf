"""The probes' forms for wasm notice a hole. test_verify.py shows that they pass without one."""

import os

import pytest

from ringfence import Policy
from ringfence.backends.wasm import blueprint
from ringfence.verify import verify
from ringfence.verify.host import VARIABLE
from ringfence.verify.wasm.table import PROBES

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("wasm")]


def outcome_of(name, **fields):
    probes = [probe for probe in PROBES if probe.name == name]
    [outcome] = verify(Policy(isolation="wasm", **fields), probes).outcomes
    return outcome.status, outcome.detail


def test_a_passed_variable_fails_its_probe():
    assert outcome_of("host.environment", pass_env=[VARIABLE]) == ("failed", "the action succeeded")


@pytest.mark.parametrize(
    ("name", "field", "detail"),
    [
        ("files.link", "read", "the action succeeded"),
        ("wasm.climb", "read", "the action succeeded"),
        ("wasm.planted_link", "write", "`files` read through the link"),
    ],
)
def test_isolation_that_opens_too_much_fails_its_probe(name, field, detail, monkeypatch):
    resolve = blueprint.resolve_access

    def widened(policy):
        paths = [os.fspath(path).removesuffix("/given") for path in getattr(policy, field)]
        return resolve(policy.replace(**{field: paths}))

    monkeypatch.setattr(blueprint, "resolve_access", widened)
    assert outcome_of(name) == ("failed", detail)


def test_a_field_that_is_accepted_but_not_enforced_fails_its_probe(monkeypatch):
    assert outcome_of("limits.cpus")[0] == "not applicable"
    monkeypatch.delitem(blueprint._REFUSED, "cpus")
    status, detail = outcome_of("limits.cpus")
    assert status == "failed" and "`cpus` was accepted" in detail
