from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Busy, Denied, Gate, PolicyError
from ringfence.gate.limits import SLICES, Rate


def works(gate, grant, name="store"):
    try:
        gate.call(grant.token, name)
    except Denied:
        return False
    return True


def test_only_the_exact_token_of_this_gate_works(gate, calls):
    grant = gate.grant()
    assert works(gate, grant)
    for forged in (
        grant.token[:-1],
        grant.token + "x",
        "",
        "\ud800",
        None,
        [],
        Gate().grant().token,
    ):
        with pytest.raises(Denied, match="token is unknown"):
            gate.call(forged, "store")
    assert len(calls) == 1


def test_a_tool_that_is_not_granted_looks_like_one_that_does_not_exist(gate):
    token = gate.grant(["store"]).token
    assert gate.call(token, "store", {"value": 1}) == 1
    for name in ("search", "absent"):
        with pytest.raises(Denied, match=f'^The tool "{name}" is not granted. Use one of: store.$'):
            gate.call(token, name, {"query": "a"})
    assert not works(gate, gate.grant([]))


def test_the_token_is_never_repeated(gate, events):
    grant = gate.grant()
    token, said = grant.token, [repr(grant)]
    for misplaced in ((token, token), (token, "store", {token: 1}), ("store", token)):
        with pytest.raises(Denied) as caught:
            gate.call(*misplaced)
        said.append(str(caught.value))
    gate.call(token, "store", {"value": token})
    assert token[-20:] not in repr([said, events])


def test_a_grant_expires_and_takes_its_children(gate, clock):
    parent = gate.grant(expires="1m")
    child = parent.narrow(expires=3600)
    clock[0] += 59
    assert works(gate, parent) and works(gate, child)
    clock[0] += 1
    for grant in (parent, child):
        with pytest.raises(Denied, match="expired"):
            gate.call(grant.token, "store")


def test_revoking_ends_the_descendants_and_no_one_else(gate):
    root = gate.grant()
    child, sibling = root.narrow(), root.narrow()
    family = [root, sibling, child, child.narrow()]
    assert all(works(gate, grant) for grant in family)
    child.revoke()
    assert [works(gate, grant) for grant in family] == [True, True, False, False]
    with pytest.raises(Denied, match="revoked"):
        child.narrow()


def test_a_child_has_no_tool_that_its_parent_lacks(gate):
    parent = gate.grant(["store"])
    assert works(gate, parent.narrow())
    with pytest.raises(Denied, match="not granted"):
        gate.call(parent.narrow().token, "search", {"query": "a"})
    with pytest.raises(Denied, match="doesn't cover search"):
        parent.narrow(["store", "search"])


def test_a_refused_call_spends_nothing(gate):
    grant = gate.grant(["store"], uses=1, rate="1/hour")
    for name, arguments in (("search", {"query": "a"}), ("store", {"wrong": 1})):
        with pytest.raises(Denied):
            gate.call(grant.token, name, arguments)
    assert works(gate, grant)
    with pytest.raises(Denied, match="spent"):
        gate.call(grant.token, "store")


def test_a_rate_says_when_to_try_again_and_spends_no_other_limit(gate, clock):
    gate.tool(name="ping", rate="1/minute")(lambda: None)
    grant = gate.grant(uses=2, rate="2/hour")
    assert works(gate, grant, "ping")
    clock[0] += 20
    with pytest.raises(Denied, match=r"tool's rate limit of 1/minute\. Try again in 40s"):
        gate.call(grant.token, "ping")
    assert not works(gate, gate.grant(), "ping")
    clock[0] += 40
    assert works(gate, grant, "ping")


@pytest.mark.parametrize("limit", [{"uses": 50}, {"rate": "50/hour"}])
def test_children_share_their_parents_limit_exactly_under_threads(gate, calls, limit):
    parent = gate.grant(**limit)
    children = [parent.narrow(uses=1000, rate="1000/second") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        allowed = sum(pool.map(lambda grant: works(gate, grant), children * 50))
    assert allowed == len(calls) == 50


@given(st.lists(st.integers(0, 200), max_size=200))
def test_a_rate_is_never_passed_and_refuses_little_more_than_it_must(gaps):
    rate, now, allowed = Rate("5/640s"), 0, []
    for gap in gaps:
        now += gap
        if rate.wait(now):
            assert sum(then > now - 650 for then in allowed) >= 5
        else:
            rate.spend(now)
            allowed.append(now)
            assert sum(then > now - 640 for then in allowed) <= 5


def test_a_rates_memory_does_not_grow_with_the_calls():
    rate = Rate("1000000/minute")
    for tick in range(100_000):
        assert not rate.wait(tick / 500)
        rate.spend(tick / 500)
    assert len(rate._slices) <= SLICES + 2


def test_ended_grants_are_forgotten_and_live_ones_kept(gate):
    token = gate.grant().token
    for _ in range(2000):
        gate.grant().revoke()
        gate.grant(expires=0)
    assert len(gate._table._grants) <= 256
    assert gate.call(token, "store", {"value": 1}) == 1


def test_live_grants_are_capped(gate, monkeypatch):
    monkeypatch.setattr("ringfence.gate.grants.MAX_GRANTS", 3)
    grants = [gate.grant() for _ in range(3)]
    with pytest.raises(Busy, match="revoke some"):
        gate.grant()
    grants[0].revoke()
    assert works(gate, gate.grant())


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"names": ["serch"]}, 'did you mean "search"'),
        ({"expires": -1}, "not a time"),
        ({"uses": 1.5}, "not a count"),
        ({"uses": True}, "not a count"),
        ({"rate": "10/fortnight"}, "not a rate"),
    ],
)
def test_a_wrong_grant_is_an_error_at_once(gate, options, problem):
    with pytest.raises(PolicyError, match=problem):
        gate.grant(**options)
