import asyncio

import pytest

from ringfence import Denied, Gate
from ringfence.events import Request


@pytest.fixture
def guarded(calls, events):
    def make(approve, **options):
        gate = Gate(approve, on_event=events.append)

        @gate.tool(approval=True, **options)
        def send(to: list[str], urgent: bool = False):
            calls.append(to)

        return gate

    return make


@pytest.mark.parametrize("answer", [False, None, 1, "yes", RuntimeError("broken")])
@pytest.mark.parametrize("is_async", [False, True])
def test_only_true_approves_and_a_no_spends_nothing(guarded, call, calls, events, answer, is_async):
    answers = [True, answer, True]

    def approve(request):
        if isinstance(given := answers.pop(), Exception):
            raise given
        return given

    async def approve_later(request):
        await asyncio.sleep(0)
        return approve(request)

    gate = guarded(approve_later if is_async else approve)
    token = gate.grant(uses=2).token
    call(gate, token, "send", {"to": ["a"]})
    with pytest.raises(Denied, match="not approved"):
        call(gate, token, "send", {"to": ["b"]})
    call(gate, token, "send", {"to": ["c"]})
    assert calls == [["a"], ["c"]]
    assert [e.data["approved"] for e in events if e.kind == "approval"] == [True, False, True]


def test_no_approver_is_a_no(guarded, calls):
    gate = guarded(None)
    with pytest.raises(Denied, match="nobody to ask"):
        gate.call(gate.grant().token, "send", {"to": []})
    assert calls == []


def test_a_late_yes_is_a_no(guarded, call, calls, release, monkeypatch):
    monkeypatch.setattr("ringfence.gate.call.ANSWER_TIME", 0.05)
    gate = guarded(lambda request: release.wait(30))
    with pytest.raises(Denied, match="not approved in time"):
        call(gate, gate.grant().token, "send", {"to": []})
    assert calls == []


def test_what_is_shown_is_what_runs(guarded, calls):
    arguments = {"to": ["a"]}

    def approve(request):
        shown = request == Request("tool", "send", {"arguments": {"to": ["a"], "urgent": False}})
        arguments["to"].append("from the caller")
        request.details["arguments"]["to"].append("from the approver")
        return shown

    gate = guarded(approve)
    gate.call(gate.grant().token, "send", arguments)
    assert calls == [["a"]]


def test_a_grant_revoked_during_the_wait_runs_nothing(guarded, calls):
    gate = guarded(lambda request: grant.revoke() or True)
    grant = gate.grant()
    with pytest.raises(Denied, match="revoked"):
        gate.call(grant.token, "send", {"to": []})
    assert calls == []


def test_the_check_is_made_again_after_the_wait(guarded, calls):
    asked = []
    gate = guarded(lambda request: asked.append(request) or True, check=lambda _: not asked)
    with pytest.raises(Denied, match="check"):
        gate.call(gate.grant().token, "send", {"to": []})
    assert (len(asked), calls) == (1, [])


def test_nobody_is_asked_about_a_call_that_would_be_refused(guarded):
    asked = []
    gate = guarded(lambda request: asked.append(request) or True, rate="1/hour")
    token = gate.grant().token
    gate.call(token, "send", {"to": []})
    for arguments in ({"to": 1}, {"to": []}):
        with pytest.raises(Denied):
            gate.call(token, "send", arguments)
    assert len(asked) == 1
