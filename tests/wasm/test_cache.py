"""Compiled code is made once, and used only if it is whole and ours."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ringfence
from ringfence.backends.wasm.runtime import build
from ringfence.backends.wasm.runtime.cache import Cache
from ringfence.backends.wasm.runtime.terms import BuildError

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs owners, modes or links")


@pytest.fixture
def cache(tmp_path):
    return Cache(str(tmp_path / "cache"), "kind", max_size=2500)


def fill(folder):
    Path(folder, "code").write_bytes(b"a" * 1000)


def test_first_uses_at_once_make_it_once(cache):
    made, together = [], threading.Barrier(4)

    def use(_):
        together.wait()
        return cache.get("key", lambda folder: (made.append(cache.find("key")), fill(folder)))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(use, range(4)))) == 1
    assert made == [None]  # Nor could it be seen half made.


def test_a_failed_build_leaves_nothing(cache, tmp_path):
    with pytest.raises(BuildError, match="can't keep compiled code"):
        cache.get("key", lambda folder: (fill(folder), os.listdir(f"{folder}/absent")))
    assert os.listdir(tmp_path / "cache/kind") == ["lock"]


def give_away(entry):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(entry / "code", 12345, 12345)


def link(entry):
    (entry / "code").rename(entry.parent / "elsewhere")
    (entry / "code").symlink_to(entry.parent / "elsewhere")


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "code").write_bytes(b"b" * 1000),
        lambda entry: (entry / "code").unlink(),
        lambda entry: (entry / "more").touch(),
        lambda entry: next(entry.glob("seal*")).write_text("[]"),
        pytest.param(lambda entry: entry.chmod(0o777), marks=posix),
        pytest.param(give_away, marks=posix),
        pytest.param(link, marks=posix),
    ],
)
def test_a_damaged_or_foreign_entry_is_made_again(cache, damage):
    entry = cache.get("key", lambda folder: (fill(folder), os.utime(f"{folder}/code", (1, 1))))
    assert cache.find("key") == entry
    damage(Path(entry))
    assert cache.find("key") is None
    assert Path(cache.get("key", fill), "code").read_bytes() == b"a" * 1000


def test_an_entry_that_was_only_touched_is_kept(cache):
    entry = cache.get("key", fill)
    os.utime(f"{entry}/code", (1, 1))
    assert cache.find("key") == entry


@posix
def test_a_folder_that_others_can_write_is_refused(cache, tmp_path):
    cache.get("key", fill)
    (tmp_path / "cache").chmod(0o777)
    with pytest.raises(BuildError, match="can't be trusted; remove it"):
        cache.find("key")


def test_what_was_used_longest_ago_makes_room(cache):
    for age, key in enumerate("ab"):
        os.utime(cache.get(key, fill), (age, age))
    cache.find("a")
    cache.get("c", fill)
    assert [key for key in "abc" if cache.find(key)] == ["a", "c"]


def test_the_key_names_both_versions(built_python):
    from importlib.metadata import version

    name = os.path.basename(build.build(built_python))
    assert version("wasmtime") in name and version("componentize-py") in name


@posix
@pytest.mark.parametrize("below", ["..", ".", "python"])
def test_no_policy_opens_the_cache_for_writing(built_python, below):
    path = os.path.normpath(os.path.join(built_python, below))
    with pytest.raises(ringfence.PolicyError, match="compiled code"):
        ringfence.run("true", write=[path])


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a back end of Linux")
def test_a_sandbox_that_may_write_around_the_cache_cannot_write_in_it(built_python, state_home):
    around, inside = Path(state_home, "canary"), Path(built_python, "canary")
    ringfence.run(f"touch {around}; touch {inside}", write=[state_home])
    assert around.exists() and not inside.exists()
    around.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a back end of Linux")
def test_a_sandbox_cannot_aim_a_link_to_the_state_folder_elsewhere(tmp_path, state_home):
    (link := tmp_path / "state").symlink_to(state_home)
    swap = f"ln -sfn /planted {link}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(link))
        result = ringfence.run(swap, write=[tmp_path])
        assert result.denials or not result.ok
    assert os.readlink(link) == str(state_home)
    assert ringfence.run(swap, write=[tmp_path]).ok


@posix
@pytest.mark.parametrize("on_terminal", [True, False])
def test_the_command_line_announces_the_build_only_on_a_terminal(tmp_path, on_terminal):
    # With no time for it, the build stops as soon as it has begun.
    program = f"import ringfence.cli as c, {build.__name__} as b; b._LONGEST_BUILD = 0; c.main()"
    arguments = "run --isolation wasm --workspace none -- python -V".split()
    ours, theirs = os.openpty() if on_terminal else os.pipe()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as stderr:
        subprocess.run(
            [sys.executable, "-c", program, *arguments],
            env=os.environ | {"XDG_STATE_HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            stderr=stderr,
            timeout=30,
        )
        said = screen.read(4096)
    assert b"took over 0 s" in said
    assert said.count(b"about a minute") == on_terminal
