"""The rules as pure decisions: nothing here is looked up or sent."""

import fnmatch
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Policy, PolicyError, Secret
from ringfence.network.dialer import bypasses
from ringfence.network.rules import Refused, Rules, _glob
from ringfence.policy.hosts import parse_host, parse_rule

PUBLIC = ip_address("93.184.216.34")
LOCAL = "127.0.0.1 127.9.9.9 0.0.0.0 :: ::1 169.254.169.254 fe80::1 fd00:ec2::254 100.100.100.200 168.63.129.16 224.0.0.1 64:ff9b::7f00:1 2002:a9fe:a9fe:: ::127.0.0.1".split()
PRIVATE = "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 fd00::1 64:ff9b::a00:1 2002:a00:1:: 198.18.0.1".split()


def rules(*allow, deny=(), pins=None):
    return Rules(allow, deny, pins or {})


def passes(check, *arguments):
    try:
        check(*arguments)
    except Refused:
        return False
    return True


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" Example.COM. ", "example.com"),
        ("https://user:pass@Example.com/a/b?c#d", "example.com:443"),
        ("http://example.com:8080/", "example.com:8080"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("*.Straße.example:8443", "*.xn--strae-oqa.example:8443"),
        (".example.com", "*.example.com"),
        ("10.1.2.3/8", "10.0.0.0/8"),
        ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
        ("[2001:DB8:0::1]:22", "[2001:db8::1]:22"),
        ("2001:db8::1:22", "2001:db8::1:22"),
        ("2001:db8::/32", "2001:db8::/32"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("0x7f.1:80", "127.0.0.1:80"),
        ("get API.example.com/v1/*", "GET api.example.com/v1/*"),
        ("GET example.com", "GET example.com/*"),
        ("https://example.com/v1/*", "* example.com:443/v1/*"),
        ("example.com/", "example.com"),
        ("*:22", "*:22"),
    ],
)
def test_a_rule_means_what_was_meant(written, meant):
    assert Policy(allow_hosts=[written]).allow_hosts == (meant,)
    assert str(parse_rule(meant)) == meant


@pytest.mark.parametrize(
    "written",
    [
        "a b c",
        "a.*.com",
        "ex*.com",
        "a.com:0",
        "a.com:*",
        "a..com",
        "10.0.0.0/33",
        "999.1.1.1",
        "x://a.com",
        "a\n.com",
    ],
)
def test_a_bad_rule_is_refused(written):
    with pytest.raises(PolicyError, match="allow_hosts: "):
        Policy(allow_hosts=[written])


@given(st.text("aZ0x.*:/[]-@ é?GET", max_size=25))
def test_any_text_is_refused_or_has_a_spelling_that_lasts(text):
    try:
        rule = parse_rule(text)
    except PolicyError:
        return
    assert parse_rule(str(rule)) == rule


LABELS = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=4).map(".".join)


@given(LABELS, LABELS, st.booleans(), st.sampled_from([80, 443, 22]))
def test_names_match_by_whole_labels_and_deny_wins(rule, name, wild, port):
    text = f"*.{rule}" if wild else rule
    matches = name.endswith(f".{rule}") if wild else name == rule
    assert passes(rules(text).check_name, name) == matches
    assert passes(rules(text).check_target, name, port) == (matches and port != 22)
    assert passes(rules(f"*:{port}", deny=[text]).check_target, name, port) != matches


@given(st.text("ab*", max_size=6), st.text("ab", max_size=8))
def test_paths_match_as_globs(pattern, text):
    assert _glob(pattern, text) == fnmatch.fnmatchcase(text, pattern)


@pytest.mark.parametrize("address", LOCAL + PRIVATE)
def test_wildcards_reach_only_public_addresses(address):
    wide = rules("*", "*.example.com", "0.0.0.0/0", "::/0")
    assert passes(wide.check_target, PUBLIC, 80) and passes(
        wide.check_address, "a.example.com", 80, PUBLIC
    )
    assert not passes(wide.check_target, ip_address(address), 80)
    assert not passes(wide.check_address, "a.example.com", 80, ip_address(address))


@pytest.mark.parametrize(
    "text",
    [
        "localhost",
        "127.1",
        "2130706433",
        "0x7f000001",
        "0177.0.0.1",
        "[::ffff:7f00:1]",
        "0xa9.254.43518",
        "\uff11\uff12\uff17.0.0.1",
    ],
)
def test_no_spelling_of_a_local_address_passes_a_wildcard(text):
    assert not passes(rules("*").check_target, parse_host(text), 80)


@pytest.mark.parametrize("address", LOCAL + PRIVATE)
def test_an_exact_name_may_be_private_but_local_only_when_pinned(address):
    arguments = ("a.example.com", 443, ip_address(address))
    assert passes(rules("a.example.com").check_address, *arguments) == (address in PRIVATE)
    assert passes(rules("a.example.com", pins={"a.example.com": address}).check_address, *arguments)


def test_a_range_opens_what_it_is_about_but_metadata_must_be_named():
    assert passes(rules("10.0.0.0/8").check_target, ip_address("10.1.1.1"), 80)
    metadata = ip_address("169.254.169.254")
    assert not passes(rules("169.254.0.0/16").check_target, metadata, 80)
    assert passes(rules("169.254.169.254").check_target, metadata, 80)
    assert not passes(
        rules("a.example.com", deny=["93.184.0.0/16"]).check_address, "a.example.com", 80, PUBLIC
    )


@pytest.mark.parametrize(
    ("request_line", "allowed"),
    [
        ("GET /v1/a/b", True),
        ("GET /v1/", True),
        ("HEAD /v1/a%2Fb", True),
        ("POST /v1/a", False),
        ("GET /v1", False),
        ("GET /v2/a", False),
        *(
            (f"GET /v1/{climb}/x", False)
            for climb in ("..", "%2e%2e", "%252e%252e", "..;", "a\\..\\..")
        ),
        *(
            (f"GET {path}", False)
            for path in ("/v1/admin", "/v1/ADMIN/", "/v1//admin/x", "/v1/%61dmin", "/v1/admin;a/x")
        ),
    ],
)
def test_request_rules_hold_however_a_path_is_spelt(request_line, allowed):
    both = rules("GET a.example.com/v1/*", deny=["a.example.com/v1/admin/*"])
    assert both.check_target("a.example.com", 443) is True
    assert passes(both.check_request, "a.example.com", 443, *request_line.split()) == allowed


def test_no_proxy():
    assert all(
        bypasses("example.com, 10.0.0.0/8", host, 80)
        for host in ("a.example.com", ip_address("10.0.0.1"))
    )
    assert not bypasses("example.com,other.example:8", "notexample.com", 80)


def test_a_secret_has_one_name():
    assert list(Policy(secrets=["A=example.com", "B=example.com"]).secrets) == ["A", "B"]
    with pytest.raises(PolicyError, match='secrets: "A,B" is not one variable'):
        Policy(secrets="A,B=example.com")


def test_a_secrets_value_is_never_shown_or_stored():
    policy = Policy(secrets={"KEY": Secret("example.com", "canary")})
    assert "canary" not in f"{policy!r} {policy.to_dict()}"
    assert Policy(**policy.to_dict()) == Policy(secrets=["KEY=example.com"])
    for bad in (
        {"KEY": "canary value!"},
        ["canary"],
        {"KEY": {"hosts": "example.com", "value": "canary\n"}},
    ):
        with pytest.raises(PolicyError) as error:
            Policy(secrets=bad)
        assert "canary" not in str(error.value)


def test_host_network_contradicts_filters():
    with pytest.raises(PolicyError, match="host_network contradicts deny_hosts"):
        Policy(host_network=True, deny_hosts=["example.com"])
