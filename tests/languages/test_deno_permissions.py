"""Deno's permissions follow from the policy, and its refusals from hostile text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Policy
from ringfence.languages.deno import refusals
from ringfence.languages.deno.permissions import LOOPBACK, Paths, derive


def net(asks=False, **fields):
    scopes = derive(Policy(**fields), Paths(), asks=asks)["net"]
    if scopes["allow"] is not True:
        scopes["allow"] = [entry for entry in scopes["allow"] if entry not in LOOPBACK]
    return scopes


def test_by_default_it_has_no_hosts_programs_imports_or_libraries():
    granted = derive(Policy(), Paths())
    assert granted["net"] == {"allow": list(LOOPBACK)}
    assert granted["run"] == {}
    assert granted["import"] == granted["ffi"] == {"deny": True}
    assert derive(Policy(allow_commands=[]), Paths())["run"] == {}


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        ("example.com", ["example.com:80", "example.com:443"]),
        ("*.example.com:8443", ["*.example.com:8443"]),
        ("GET example.com:81/v1/*", ["example.com:81"]),
        ("192.0.2.0/24:22", ["192.0.2.0/24"]),
        ("[2001:db8::1]:22", ["[2001:db8::1]:22"]),
        ("2001:db8::/32", True),
        ("*", True),
    ],
)
def test_it_allows_no_less_than_a_rule_does(rule, allowed):
    assert net(allow_hosts=[rule]) == {"allow": allowed}


@pytest.mark.parametrize(
    ("rules", "denied"),
    [
        (["a.example.com", "192.0.2.1:22"], ["a.example.com", "192.0.2.1:22"]),
        (["*.example.com", "example.com"], ["*.example.com", "example.com"]),
        (["*.example.com", "POST example.org/*", "localhost", "198.18.0.0/15"], None),
    ],
)
def test_it_denies_no_more_than_a_rule_does(rules, denied):
    assert net(allow_hosts=["*"], deny_hosts=rules).get("deny") == denied


def test_an_approver_or_the_hosts_network_leaves_hosts_to_the_back_end():
    assert net(asks=True) == net(host_network=True) == {"allow": True}


def test_what_is_hidden_protected_or_only_read_is_denied():
    paths = Paths(["/r", "/w/r", "/top"], ["/w", "/top/w"], ["/w/.env"], ["/w/.git/hooks"])
    granted = derive(Policy(), paths)
    assert granted["read"]["deny"] == ["/w/.env"]
    assert granted["write"] == {
        "allow": ["/w", "/top/w", "/dev/null"],
        "deny": ["/w/.env", "/w/.git/hooks", "/r", "/w/r"],
    }
    assert derive(Policy(read_only=True), paths)["write"]["allow"] == ["/dev/null"]


def denial(kind, target, **fields):
    note = json.dumps([f'Requires {kind} access to "{target}", run again with the --x', "/w"])
    return refusals.from_note(note.encode(), Policy(**fields), Paths())


def test_a_fix_is_the_narrowest_that_would_do():
    assert denial("read", '../a"b').allow == ("read", '/a"b')
    assert denial("net", "example.com:22").allow == ("allow_hosts", "example.com:22")
    assert denial("net", "*:443") is None
    fix = denial("net", "a.example.com:443", deny_hosts=["*.example.com"]).fix
    assert fix == 'remove "*.example.com" from deny_hosts'


@settings(max_examples=60)
@given(st.sampled_from("read write net run all".split()), st.text(st.characters()), st.binary())
def test_any_note_gives_a_bounded_denial_or_none(kind, target, noise):
    assert refusals.from_note(noise, Policy(), Paths()) is None
    found = denial(kind, target * 400)
    assert found is None or len(found.target.encode().decode()) <= refusals.MAX_TARGET
