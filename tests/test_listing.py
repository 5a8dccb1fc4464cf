"""The cached listing of a host's tree."""

import os
import time

from ringfence.safefs import listing
from ringfence.safefs.listing import listings


def grow(top, *files):
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    return str(top)


def test_every_folder_is_listed_and_no_link_is_followed(tmp_path):
    root = grow(tmp_path, "a/b/c", "d")
    (tmp_path / "link").symlink_to("a")
    found = listings(root)
    assert {path: (set(each.names), each.folders) for path, each in found.items()} == {
        "": ({"a", "d", "link"}, ("a",)),
        "a": ({"b"}, ("b",)),
        "a/b": ({"c"}, ()),
    }
    assert found.unlisted == ()


def test_only_a_changed_folder_gets_a_new_listing(tmp_path):
    root = grow(tmp_path, "a/x", "b/y")
    first = listings(root)
    assert listings(root) is first
    grow(tmp_path, "b/z")
    second = listings(root)
    assert second["a"] is first["a"]
    assert second["b"].names == {"y", "z"}


def test_a_settled_folder_is_not_read_again_until_it_is_swapped(tmp_path, monkeypatch):
    root = grow(tmp_path, "a/b/x", "c/b/y")
    monkeypatch.setattr(listing, "_TICK_NS", 0)
    monkeypatch.setattr(listing, "_SLOW_TICK_NS", 0)
    first = listings(root)
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert listings(root) is first
    time.sleep(0.02)  # past the clock's tick
    (tmp_path / "a").rename(tmp_path / "old")
    (tmp_path / "c").rename(tmp_path / "a")
    assert listings(root)["a/b"].names == {"y"}


def test_a_change_within_one_tick_of_the_clock_is_seen(tmp_path, monkeypatch):
    root = grow(tmp_path, "x")
    monkeypatch.setattr(listing, "_TICK_NS", 10**12)
    monkeypatch.setattr(listing, "_has_changed", lambda *_: False)
    listings(root)
    grow(tmp_path, "y")
    assert listings(root)[""].names == {"x", "y"}


def test_one_walk_serves_all_who_asked_before_it(tmp_path):
    root, before = grow(tmp_path, "x"), time.time_ns()
    first = listings(root)
    grow(tmp_path, "y")
    assert listings(root, after_ns=before) is first
    assert listings(root, after_ns=time.time_ns())[""].names == {"x", "y"}
    assert listings(root, after_ns=before) is first


def test_a_walk_serves_the_folders_beneath_its_top(tmp_path):
    root, before = grow(tmp_path, "a/b/x", "ab/y"), time.time_ns()
    whole = listings(root)
    assert listings(f"{root}/a", after_ns=before) == {"": whole["a"], "b": whole["a/b"]}


def test_folders_past_the_limits_are_named(tmp_path, monkeypatch):
    root = grow(tmp_path, *(f"big/{number}" for number in range(9)), "small/x", "tiny/deep/y")
    monkeypatch.setattr(listing, "MAX_NAMES", 8)
    monkeypatch.setattr(listing, "MAX_FOLDERS", 4)
    found = listings(root)
    assert list(found) == ["", "small", "tiny"]
    assert found.unlisted == ("big", "tiny/deep")
    assert listings(f"{root}/missing").unlisted == ("",)
