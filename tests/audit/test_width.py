import sys

import pytest

from ringfence import Policy
from ringfence.audit.width import wider_fields

WIDER = {
    "isolation": "none",
    "backend": "none",
    "workspace": "/usr",
    "read": "/usr",
    "write": "/usr",
    "devices": "gpu",
    "allow_hosts": "example.com",
    "pin_hosts": {"example.com": "192.0.2.1"},
    "secrets": "KEY=example.com",
    "host_network": True,
    "timeout": 61,
    "memory": None,
    "non_root": False,
    "seccomp": None,
    "env": "A=b",
    "pass_env": "HOME",
    "python": sys.executable,
    "preload": "json",
    "tools": "all",
    "audit": "/elsewhere.jsonl",
}


@pytest.mark.parametrize("name", WIDER)
def test_each_widening_is_noticed(name):
    assert wider_fields(Policy(**{name: WIDER[name]})) == [name]


@pytest.mark.parametrize("preset", ["default", "strict", "trust-low"])
def test_narrowing_is_not_widening(preset):
    assert (
        wider_fields(Policy.preset(preset).replace(hide="*.pem", cpus=1, allow_commands="ls")) == []
    )
