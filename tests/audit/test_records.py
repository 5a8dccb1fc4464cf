"""What a record holds, and what it never does."""

import base64
import hashlib

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringfence import Policy, Result, Secret
from ringfence.audit.chain import LONGEST
from ringfence.audit.records import CODE_SIZE, PLAIN
from ringfence.policy import run_limits
from ringfence.redaction.tokens import FORMATS

DONE = Result(reason="exited", message="", exit_code=3, stdout_bytes=b"out", stderr_bytes=b"e")
TOKEN = "ghp_" + "a1" * 18
CANARY = "canary-value"


def test_a_run_has_its_call_policy_and_outcome(log):
    policy = Policy(memory="64MiB")
    call = {"how": "run_code", "code": "print(1)", "language": "python", "stdin": b"private"}
    call["limits"] = run_limits(policy, {"timeout": 5})
    log.recorder(sandbox="box", policy=policy, backend="native").run(call, DONE)
    [record] = log.records()
    expected = {
        "version": 1,
        "kind": "run",
        "sandbox": "box",
        "backend": "native",
        "policy": policy.to_dict(),
        "code": "print(1)",
        "code_sha256": hashlib.sha256(b"print(1)").hexdigest(),
        "exit_code": 3,
        "reason": "exited",
        "output_size": 4,
        "stdin_size": 7,
    }
    assert {key: record[key] for key in expected} == expected
    assert record["limits"]["timeout"] == 5
    assert "private" not in log.text()


def test_a_sandbox_that_broke_is_recorded_as_an_error(log):
    log.recorder().run({"how": "run", "command": ["true"]}, None, "the guest left")
    [record] = log.records()
    assert (record["reason"], record["message"]) == ("error", "the guest left")


def test_an_events_data_cannot_pass_for_the_records_own_keys(log):
    log.recorder(sandbox="box").event("denial", {"kind": "network", "sandbox": "x", "hash": ""})
    [record] = log.records()
    assert (record["kind"], record["sandbox"], record["data"]["kind"]) == (
        "denial",
        "box",
        "network",
    )


def test_declared_secrets_and_tokens_are_masked_everywhere(log):
    encoded = base64.b64encode(CANARY.encode()).decode()
    text = f"{CANARY} {encoded} {TOKEN}"
    policy = Policy(secrets={"KEY": Secret("example.com", CANARY)}, env={"A": text})
    recorder = log.recorder(policy=policy, secrets={"KEY": CANARY})
    call = {"command": ["echo", text], "env": {"B": text}, "cwd": text, "files": [text]}
    recorder.run(call, None, text)
    recorder.run({"code": text}, DONE)
    recorder.event("tool", {"arguments": {text: [text.encode()]}, text: 1})
    assert [word for word in text.split() if word in log.text()] == []
    assert log.records()[0]["policy"]["secrets"] == {"KEY": {"hosts": ["example.com"]}}


@pytest.mark.parametrize(
    "call",
    [
        {"command": ["mysql", "--password", CANARY]},
        {"command": ["tool", f"--api-key={CANARY}"]},
        {"command": f"PGPASSWORD={CANARY} psql"},
        {"command": f"tool --token '{CANARY}'"},
        {"command": f"curl 'https://example.com/?access_token={CANARY}&x=1'"},
        {"code": f"connect(password='{CANARY}')"},
        {"code": f'os.environ["SECRET_KEY"] = "{CANARY}"'},
        {"code": f'login({{"password": "{CANARY}"}})'},
        {"command": f"echo {CANARY}", "env": {"STRIPE_KEY": CANARY}},
    ],
    ids=str,
)
def test_values_named_like_passwords_are_masked(log, call):
    log.recorder().run({"command": f"echo {CANARY}"}, DONE)
    log.recorder().run(call, DONE)
    assert log.text().count(CANARY) == 1
    assert log.records()[1]["redacted"]


def test_no_format_of_token_passes_for_a_plain_line():
    assert PLAIN.fullmatch("echo 1")
    assert [lead for form in FORMATS for lead in form.leads if PLAIN.fullmatch(lead.decode())] == []


def test_a_secret_made_of_plain_letters_is_masked(log):
    log.recorder(secrets={"A": "plainword"}).run({"command": "echo plainword"}, DONE)
    log.recorder().run({"command": "echo otherword", "env": {"TOKEN": "otherword"}}, DONE)
    assert [record["command"] for record in log.records()] == [
        "echo [REDACTED:A]",
        "echo [REDACTED:TOKEN]",
    ]


def test_a_password_is_masked_in_the_result_too(log):
    data = {"arguments": {"user": "ann", "auth": {"a": 1}, "db_password": CANARY}, "result": CANARY}
    log.recorder().event("tool", data)
    assert CANARY not in log.text()
    assert log.records()[0]["data"]["arguments"]["user"] == "ann"


def test_secret_variables_of_the_policy_are_masked_wherever_they_appear(log, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "passed-on")
    random = "f3a9c1d27b6e4058f3a9c1d27b6e4058"
    policy = Policy(env={"DB_PASS": CANARY, "X": random, "MODE": "test"}, pass_env=["DEPLOY_TOKEN"])
    log.recorder(policy=policy).run({"command": f"echo {CANARY} passed-on"}, DONE)
    assert [text for text in (CANARY, random, "passed-on") if text in log.text()] == []
    assert log.records()[0]["policy"]["env"]["MODE"] == "test"


def test_ordinary_code_and_policies_are_kept_as_they_are(log):
    code = "call(token=token, max_tokens=5)\nif password == 'x': pass\ntokens = 'a b'"
    policy = Policy(pin_hosts={"auth.example.com": "192.0.2.1"})
    log.recorder(policy=policy).run({"code": code}, DONE)
    [record] = log.records()
    assert (record["code"], record["policy"], "redacted" in record) == (
        code,
        policy.to_dict(),
        False,
    )


@pytest.mark.parametrize("after", [0, 100_000])
def test_a_cut_leaves_no_part_of_a_secret(log, after):
    for back in range(10, 40, 3):
        code = " " * (CODE_SIZE - back) + TOKEN + " " * (after + 100)
        log.recorder().run({"code": code}, DONE)
    assert "a1a1" not in "".join(record["code"] for record in log.records())
    assert all(record["capped"] == ["code"] for record in log.records())


class Hostile(dict):
    def items(self):
        raise RuntimeError


def test_hostile_values_never_break_a_record(log):
    loop, deep = [], {}
    loop += [loop] * 50
    for _ in range(5000):
        deep = {"a": deep}
    values = [float("nan"), -float("inf"), "\ud800\n\x1b", b"\xff", 10**5000, loop, deep, object()]
    values += [
        Hostile(),
        {(1, 2): 3, None: 4},
        "\U0001f600" * 10**6,
        [0.1] * 10**6,
        [2**64 - 1] * 9999,
    ]
    for value in values:
        log.recorder().event("tool", {"arguments": value, "ok": True})
    assert [record["data"]["ok"] for record in log.records()] == [True] * len(values)
    for line in log.path.read_bytes().splitlines():
        assert msgspec.json.decode(line)
        assert line.isascii()
        assert len(line) < 12_000


def test_the_largest_records_fit_the_stated_size(log):
    big = "\U0001f600" * 100_000
    many = [f"/{index}{'x' * 200}" for index in range(1000)]
    policy = Policy(hide=many, deny_patterns=many, env={"A": big}, pass_env=many)
    call = {
        "code": big,
        "language": big,
        "env": {big: big},
        "cwd": big,
        "files": many,
        "snapshot": big,
    }
    log.recorder(policy=policy).run(call, None, big)
    log.recorder().event(big, {f"{index}{big}": big for index in range(100)})
    assert max(map(len, log.text().splitlines())) < LONGEST


LEAVES = st.none() | st.floats() | st.integers() | st.binary() | st.text(st.characters())
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(LEAVES, inner))


@settings(suppress_health_check=list(HealthCheck), max_examples=50)
@given(VALUES)
def test_any_value_makes_strict_json_that_verifies(log, value):
    log.recorder().event("tool", {"result": value})
    assert msgspec.json.decode(log.path.read_bytes().splitlines()[-1])["kind"] == "tool"
    assert log.verify().fault is None
