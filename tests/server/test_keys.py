import os

import pytest

from ringfence import PolicyError
from ringfence.server import keys

ONE, TWO = "e2b_" + "1" * 40, "e2b_" + "2" * 40
FILE = f"# Who may come in\nzoë {ONE} sandboxes=3 storage=2GiB lifetime=1h\n\nci {TWO}  # builds\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv(keys.VARIABLE, raising=False)

    def load(data, mode=0o600):
        path = tmp_path / "keys"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        path.chmod(mode)
        return keys.load(str(path), pytest.fail)

    return load


@pytest.mark.parametrize(
    "data",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("ë", "e\u0308"),
        FILE.replace(" ", "\t").replace("=", " = ").replace(ONE, f'"{ONE}"'),
        FILE.encode("utf-16-le"),
        FILE.replace("=3", '="3"').replace("2GiB", "'2 GiB'").replace("1h", "59m60s"),
        "version = 1\n" + FILE.replace("sandboxes", "Metrics=Off Sandboxes"),
    ],
    ids="plain notepad powershell decomposed spaced unmarked quoted capitals".split(),
)
def test_a_file_is_read_as_people_write_it(load, data):
    found = load(data)
    assert found.check(ONE) == keys.Key("zoë", sandboxes=3, storage=2 << 30, lifetime=3600)
    assert found.check(TWO) == keys.Key("ci")
    assert [found.check(wrong) for wrong in (None, "", ONE[:-1], "zoë", "\udc80")] == [None] * 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE, "line 1: write each line"),
        (f"{ONE} {TWO}", "looks like a key"),
        ("a short", "16 to 256"),
        (f"a {ONE}\nb {ONE}", "line 2: an earlier line has the same key"),
        (f"a {ONE} {TWO}", "write quotas like"),
        (f"a {ONE} sandboxes=-1", "write quotas like"),
        (f"a {ONE} sandboxes=1 sandboxes=9", "once each"),
        (f"a {ONE} sandboxes=1\na {TWO} sandboxes=2", "other quotas"),
        (FILE.encode("cp1252"), "line 2: .*save the file as UTF-8"),
        ("# nobody", "holds no key"),
    ],
)
def test_a_wrong_file_is_refused_without_quoting_it(load, text, cause):
    with pytest.raises(PolicyError, match=cause) as caught:
        load(text)
    assert ONE not in str(caught.value) and TWO not in str(caught.value)


def test_a_file_that_anyone_can_read_is_refused(load):
    with pytest.raises(PolicyError, match="chmod o="):
        load(FILE, 0o644)


def test_its_path_may_start_at_home(load, tmp_path, monkeypatch):
    load(FILE)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert keys.load("~/keys", pytest.fail).check(TWO) == keys.Key("ci")


def test_two_keys_of_one_name_are_one_holder(load):
    found = load(f"a {ONE} sandboxes=1\na {TWO}")
    assert found.check(ONE) == found.check(TWO) == keys.Key("a", sandboxes=1)


def test_a_key_is_made_once_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv(keys.VARIABLE, "")
    with pytest.raises(PolicyError, match=keys.VARIABLE):
        keys.load(None, pytest.fail)
    monkeypatch.delenv(keys.VARIABLE)
    said = []
    first, again = keys.load(None, said.append), keys.load(None, pytest.fail)
    (secret,) = (word for word in said[0].split() if word.startswith("e2b_"))
    assert first.check(secret).name == again.check(secret).name == "default"
    assert os.stat(first.path).st_mode & 0o777 == 0o600
