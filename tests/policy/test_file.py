import codecs
import json

import pytest

from ringfence import Policy, PolicyError
from ringfence.policy import source_file

CLEAN = 'version = 1\ncpu_time = 90\nprocesses = 8\nhide = ["/café"]\n[env]\nMODE = "test"\n'
MEANT = Policy(cpu_time=90, processes=8, hide="/café", env={"MODE": "test"})


@pytest.fixture
def load(tmp_path):
    def load(content, name="ci.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" = ", "\xa0=\xa0"),
        CLEAN.replace("cpu_time", "CPU-time"),
        CLEAN.replace("90", '"1m30s"').replace("8", '"8"').replace("= 1", '= "1"'),
        CLEAN.replace('["/café"]', '"/café"'),
        'preset = " Default "\n' + CLEAN,
        json.dumps(MEANT.to_dict()),
        json.dumps(MEANT.to_dict(), indent=1).replace("\n", "\r\n\r\n").encode("utf-16"),
        '\ufeff{"cpu-time": "1m30s", "processes": "8", "hide": "/café", "env": "MODE=test"}',
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, content):
    assert load(content) == MEANT


def test_choices_and_presets_take_dashes_or_underscores(load):
    policy = load('preset = "trust_medium"\ntools = "read-only"')
    assert policy == Policy.preset("trust-medium").replace(tools="read_only")


@pytest.mark.parametrize("start", ["~/", ""])
def test_every_path_starts_at_home_or_beside_the_file(load, tmp_path, monkeypatch, start):
    monkeypatch.setenv("HOME", str(tmp_path if start else tmp_path.parent))
    monkeypatch.chdir("/")
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "in/a.tar").touch(0o755)
    paths = dict.fromkeys(("image", "seccomp", "python", "allow_commands", "hide"), "in/a.tar")
    paths |= {"read": "in", "write": "out", "audit": "log"}
    for name, path in (paths | {"workspace": "out"}).items():
        found = getattr(load(json.dumps({name: start + path})), name)
        assert (found[-1] if isinstance(found, tuple) else found) == str(tmp_path / path)


def test_paths_are_relative_to_the_file(load, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir("/")
    policy = load('workspace = "."\nread = "data"\nhide = ".env"')
    assert (policy.workspace, policy.read) == (str(tmp_path), (str(tmp_path / "data"),))
    assert policy.hide == (".env",)
    assert policy.named == {"workspace", "read", "hide"}


def test_a_relative_hide_also_matches_beside_a_file_outside_the_workspace(load, tmp_path):
    assert load('hide = ".env"').hide == (".env", str(tmp_path / ".env"))


def test_a_file_adds_to_its_preset(load):
    policy = load('preset = "dev"\nmemory = "1g"\npass_env = "CI"')
    assert (policy.memory, policy.workspace_mode) == (2**30, "write")
    assert {"PATH", "CI"} <= set(policy.pass_env)


def test_a_policy_remembers_its_file_through_changes(load, tmp_path):
    assert source_file(load(CLEAN).replace(timeout=1)) == str(tmp_path / "ci.toml")
    assert source_file(Policy()) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\ntimout = 1", 'unknown field "timout" in .*ci.toml, line 2; did you mean "timeout"'),
        ('\n\nmemory = "lots"', "ci.toml, line 3: memory: .*not a size"),
        ('{\n"memory": "lots"}', "line 2: memory: .*not a size"),
        ("later = 1\nversion = 2", "version 2 is newer"),
        ("version = true", "write version = 1"),
        ('preset = "strick"', 'did you mean "strict"'),
        ("cpu_time = 1\ncpu-time = 2", "line 2: cpu_time is set twice"),
        ('{"hide": "a",\n"hide": "b"}', 'line 2: "hide" is set twice'),
        ('\nhide = ".env, keys"', "line 2: hide: .*one path or several"),
        ('timeout = "1:30"', "line 1: timeout: .*not a time"),
        ('processes = "1,200"', "line 1: processes: .*not a number"),
        ("[limits]\ntimeout = 1", "a policy is flat"),
        ('[env]\nA = "1"\ntimeout = 5', r"move it above \[env\]"),
        ("memory = 1GiB", r'line 1 \("memory = 1GiB"\), is not valid TOML'),
        ('{"timeout": 1,}', "not valid JSON.*trailing commas"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ('\nhide = "/café"'.encode("cp1252"), "line 2: .*save the file as UTF-8"),
        ('preset = "strict"\nwrite = "."', "ci.toml: read_only contradicts write"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_unclear_file_is_refused_with_its_cause_and_line(load, content, message):
    with pytest.raises(PolicyError, match=message):
        load(content)


def test_json_must_hold_an_object(load):
    with pytest.raises(PolicyError, match="must hold one object"):
        load("[]", "ci.json")


def test_a_missing_file_is_a_policy_error(tmp_path):
    with pytest.raises(PolicyError, match=r"gone\.toml.*No such file"):
        Policy.load(tmp_path / "gone.toml")


@pytest.mark.parametrize("hide", ["Smith, J", "Smith, J/*.pdf", "{}/w/Smith, J", "key[0,1]"])
def test_a_comma_may_be_part_of_one_hidden_path(load, tmp_path, hide):
    (tmp_path / "w/Smith, J").mkdir(parents=True)
    (tmp_path / "w/Smith, J/pay.pdf").touch()
    hide = hide.format(tmp_path)
    assert hide in load(f'hide = "{hide}"\nworkspace = "w"').hide
