"""The host runs out of descriptors, or of disk. The callers check that nothing is left or lost."""

import os
import re

import pytest

# With /var/tmp shut, ringfence has no other place for its state.
MOUNTS = "mount -t tmpfs -o size=2m,nr_inodes=200 small small; mount -t tmpfs -o ro shut /var/tmp"


def test_too_few_descriptors_at_any_step_is_an_error_that_names_the_fix(caller, isolation):
    errors = caller("starved", isolation).splitlines()
    assert {error.split()[0] for error in errors} >= {"command", "code", "lasting", "commit"}
    assert [error for error in errors if "`ulimit -n`" not in error] == []


@pytest.fixture
def cramped(caller, tmp_path):
    (tmp_path / "small").mkdir()
    unshare, shed = ["unshare", "--mount"], ""
    if os.getuid() != 0:  # An ordinary user stays one, but for the moment that the mounts take.
        unshare += ["--map-current-user", "--keep-caps"]
        shed = "setpriv --inh-caps=-all --ambient-caps=-all"
    under = [*unshare, "sh", "-ec", f'{MOUNTS}; exec {shed} "$@"', "sh"]
    return lambda *arguments: caller("cramped", *arguments, under=under).splitlines()


def test_a_full_state_folder_is_named(cramped, isolation, tmp_path):
    errors = cramped(isolation, "state")
    assert errors and all(f"{tmp_path}/small/ringfence" in error for error in errors), errors
    assert all(re.search("No space left|no room", error) for error in errors), errors


@pytest.mark.parametrize("isolation", ["native"], indirect=True)
@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("workspace", "SandboxError: could not commit '.*': No space left"),
        ("audit", "Unavailable: the audit log .* No space left on device; free some space"),
        ("results", "status 125: ringfence: .*No space left on device: .*/results"),
    ],
    ids=["workspace", "audit", "results"],
)
def test_a_full_disk_loses_nothing(cramped, isolation, place, message):
    errors = cramped(isolation, place)
    assert errors and all(re.search(message, error) for error in errors), errors
