"""Every request is one that Firecracker's published specification allows.

RINGFENCE_TEST_FIRECRACKER_SPEC names src/firecracker/swagger/firecracker.yaml of its source.
"""

import json
import os
import socket
import tomllib
from pathlib import Path

import pytest

from ringfence.backends.vm.firecracker import api, monitor

RECORDED = tomllib.loads(Path(__file__).with_name("api.toml").read_text())
TYPES = {"integer": int, "string": str}


@pytest.fixture(scope="module")
def published():
    if not (path := os.environ.get("RINGFENCE_TEST_FIRECRACKER_SPEC")):
        pytest.skip("RINGFENCE_TEST_FIRECRACKER_SPEC is not set")
    import yaml

    spec = yaml.safe_load(Path(path).read_text())
    assert "application/json" in spec["consumes"]

    def schema(path):
        put = spec["paths"][path]["put"]
        assert [int(code) for code in put["responses"] if str(code).startswith("2")] == [204]
        (body,) = put["parameters"]
        return spec["definitions"][body["schema"]["$ref"].rpartition("/")[2]]

    return {path: schema(path) for path in RECORDED}


def check(body, schema):
    assert set(schema["required"]) <= set(body) <= set(schema["properties"])
    for name, value in body.items():
        rule = schema["properties"][name]
        assert type(value) is TYPES[rule["type"]]
        assert value in rule.get("enum", [value])
        assert rule.get("minimum", value) <= value <= rule.get("maximum", value)


def check_all(schemas):
    for cpus in range(1, 70):
        requests = monitor.requests("/", "quiet", 512 << 20, cpus)
        assert [path for path, _ in requests] == list(schemas)
        for path, body in requests:
            check(body, schemas[path])
        count = requests[0][1]["vcpu_count"]
        assert count >= min(cpus, 32)
        assert count == 1 or count % 2 == 0


def test_the_requests_follow_the_record():
    check_all(RECORDED)


def test_the_requests_follow_the_specification(published):
    check_all(published)


def test_the_record_follows_the_specification(published):
    for path, schema in RECORDED.items():
        assert schema["required"] == published[path]["required"]
        for name, rule in schema["properties"].items():
            theirs = published[path]["properties"][name]
            assert rule == {key: theirs[key] for key in theirs if key != "description"}


def exchange(answers, requests):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(answers)
        theirs.shutdown(socket.SHUT_WR)
        api.put_all(ours, requests)
        return theirs.recv(4096)


def test_a_request_is_a_put_of_json():
    head, _, body = exchange(b"HTTP/1.1 204 \r\n\r\n", [("/a", {"b": 1})]).partition(b"\r\n\r\n")
    assert head.startswith(b"PUT /a HTTP/1.1\r\n")
    assert b"Content-Type: application/json" in head
    assert json.loads(body) == {"b": 1}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b'HTTP/1.1 400 \r\n\r\n{"fault_message": "no KVM"}', "refused /a: no KVM"),
        (b"HTTP/1.1 500 \r\n\r\n[", r"refused /a: \["),
        (b"", "stopped answering"),
        (b"HTTP/1.1 204 \r\nConnection: close\r\n\r\n", "stopped answering"),
    ],
)
def test_a_refusal_or_silence_is_reported(answer, problem):
    with pytest.raises(RuntimeError, match=problem):
        exchange(answer, [("/a", {}), ("/b", {})])
