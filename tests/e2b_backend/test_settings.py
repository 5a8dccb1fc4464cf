"""What is decided before anything is sent. No test here starts a sandbox."""

import os

import pytest
import serving

import ringfence
from ringfence import Policy, Unavailable
from ringfence.backends import selection
from ringfence.backends.e2b import service

NOWHERE = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    serving.require("e2b")
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)

    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"E2B_{name}", value)

    return set_all


def assess(**fields):
    return selection.load("e2b").assess(Policy(backend="e2b", **fields))


def test_a_missing_key_is_named():
    with pytest.raises(Unavailable, match="set E2B_API_KEY"):
        ringfence.run("true", backend="e2b")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(service.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r'run: .* "e2b>='):
        assess()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"API_URL": NOWHERE}, "set both"),
        ({"SANDBOX_URL": NOWHERE}, "set both"),
        ({"SANDBOX_URL": NOWHERE, "DOMAIN": "e2b.app"}, "set both"),
        ({"API_URL": NOWHERE, "DOMAIN": "E2B.app."}, "set both"),
        ({"API_URL": "localhost:3000", "SANDBOX_URL": NOWHERE}, "E2B_API_URL is no URL"),
        ({"API_URL": NOWHERE, "SANDBOX_URL": NOWHERE, "DEBUG": "True"}, "unset E2B_DEBUG"),
        ({"API_URL": NOWHERE, "SANDBOX_URL": NOWHERE, "API_KEY": "a\nb"}, "check E2B_API_KEY"),
    ],
)
def test_variables_that_would_mislead_are_refused(variables, values, words):
    variables(**{"API_KEY": "key"} | values)
    with pytest.raises(Unavailable, match=words):
        service.find()


@pytest.mark.parametrize(
    ("domain", "api", "sandbox", "is_e2b"),
    [
        ("e2b.app", "https://api.e2b.app", "", True),
        ("e2b.app", "https://api.e2b.app", "https://sandbox.e2b.app", True),
        ("e2b.app", "https://8000-abc.e2b.app", "https://8000-abc.e2b.app", False),
        ("e2b.app", "http://api.e2b.app", "", False),
        ("e2b.app", "https://api.e2b.app.example.com", "", False),
        ("e2b.app", "https://api.e2b.app", NOWHERE, False),
        ("example.com", "https://api.example.com", "", False),
    ],
)
def test_only_e2bs_own_addresses_count_as_its_service(domain, api, sandbox, is_e2b):
    assert service.Service("key", domain, api, sandbox).is_e2b == is_e2b


@pytest.mark.parametrize(
    "fields",
    [
        *({name: ["/usr"]} for name in ("read", "write")),
        *({name: True} for name in ("host_network", "read_only", "noexec", "explain")),
        *({name: False} for name in ("non_root", "drop_capabilities", "no_new_privileges")),
        *({"workspace_mode": mode, "workspace": "/usr"} for mode in ("read", "write")),
        {"devices": ["/dev/null"]},
        {"python": "/usr/bin/python3"},
        {"cpus": 1},
        {"disk_rate": "1MiB"},
        {"isolation": "vm"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_nothing_would_hold_is_refused_by_name(variables, fields):
    variables(API_KEY="key", API_URL=NOWHERE, SANDBOX_URL=NOWHERE)
    assert assess()["files"] == "remote server"
    with pytest.raises(Unavailable, match=f"^{next(iter(fields))}: "):
        assess(**fields)


def test_choosing_it_rents_nothing_and_auto_never_takes_it(variables):
    variables(API_KEY="key", API_URL=NOWHERE, SANDBOX_URL=NOWHERE)
    assert selection.choose(Policy(backend="e2b")).level == "vm"
    assert "e2b" not in selection.AUTOMATIC + selection.VIRTUAL
