"""The fixes that `doctor` prints for refused namespaces."""

import os
import re
import subprocess
import sys

import pytest

from ringfence.backends import host


@pytest.fixture
def settings(monkeypatch):
    values = {}
    monkeypatch.setattr(host, "_sysctl", lambda name: values.get(name, ""))
    monkeypatch.setattr(host, "_CONTAINER_MARKS", ())
    return values


def test_each_switch_that_is_off_is_named(settings):
    settings |= {"user.max_net_namespaces": "0", "kernel.unprivileged_userns_clone": "0"}
    command = "sudo sysctl user.max_net_namespaces=15000 kernel.unprivileged_userns_clone=1"
    assert f"`{command}`" in host.namespace_fix()


def test_on_ubuntu_the_profile_is_for_the_real_interpreter(settings):
    settings["kernel.apparmor_restrict_unprivileged_userns"] = "1"
    assert "\n" not in host.namespace_fix()
    assert host.apparmor_commands(os.path.realpath(sys.executable)) in host.namespace_fix(
        in_full=True
    )


@pytest.mark.parametrize("path", ["/opt/py/bin/python3.12", '/a b/{*,é}"$(exit)\nEND\n/py'])
def test_the_commands_write_one_profile_and_load_it(path):
    sudo = 'sudo() { echo "$*" >&2; if [ "$1" = tee ]; then cat >&2; fi; }\n'
    said = subprocess.run(["sh", "-ec", sudo + host.apparmor_commands(path)], capture_output=True)
    shape = (
        rb"tee (/etc/apparmor.d/([\w-]+))\nabi <abi/4.0>,\ninclude <tunables/global>\n"
        rb'profile \2 "([\w/.\\]+)" flags=\(unconfined\) {\n  userns,\n}\napparmor_parser -r \1\n'
    )
    pattern = re.fullmatch(shape, said.stderr)[3]
    assert pattern.decode("unicode_escape").encode("latin-1") == path.encode()
