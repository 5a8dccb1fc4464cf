"""Labels on a host that has neither module. tests/hosts has them where AppArmor is active."""

import os
import shutil
import subprocess

import pytest

import ringfence
from ringfence.backends import labels as host
from ringfence.linux import labels


@pytest.mark.parametrize(
    ("label", "shown", "held"),
    [
        ("ringfence", "ringfence (enforce)", True),
        ("ringfence", "ringfence (kill)", True),
        ("ringfence", "ringfence//&unconfined (enforce)", True),
        ("a//&b", "b//&a (enforce)", True),
        ("a//&b", "a (enforce)", False),
        ("ringfence", "ringfence (complain)", False),
        ("ringfence", "ringfence (unconfined)", False),
        ("ringfence", "other//&ringfence (mixed)", False),
        ("ringfence", "ringfence-python (enforce)", False),
        ("unconfined", "unconfined", False),
    ],
)
def test_only_an_enforcing_profile_of_that_name_counts(label, shown, held):
    assert labels.holds("apparmor", label, shown) is held


def test_only_the_same_context_counts():
    assert labels.holds("selinux", "u:r:box_t:s0", "u:r:box_t:s0")
    assert not labels.holds("selinux", "u:r:box_t:s0", "u:r:unconfined_t:s0")


@pytest.mark.parametrize("name", ["auto", "native", "landlock", "basic"])
@pytest.mark.parametrize("field", ["apparmor", "selinux"])
def test_a_label_that_the_host_lacks_is_refused_by_name(field, name):
    with pytest.raises(ringfence.Unavailable, match=f"{field}: "):
        ringfence.run(["true"], backend=name, **{field: "ringfence-absent"})


@pytest.mark.parametrize("field", ["apparmor", "selinux"])
def test_a_process_that_cannot_take_its_label_says_so(field):
    assert host._attempt(field, "ringfence-absent").startswith(f"{field}: ")


def test_the_shipped_profile_compiles():
    if not (parser := shutil.which("apparmor_parser", path=f"{os.defpath}:/usr/sbin:/sbin")):
        pytest.skip("apparmor_parser is not installed")
    subprocess.run([parser, "--skip-kernel-load", "--skip-cache", host.PROFILE], check=True)
