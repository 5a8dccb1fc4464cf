import inspect
import json
import os
import random
import shlex

import pytest

from ringfence import PolicyError, Sandbox, SandboxError

pytestmark = pytest.mark.usefixtures("backend")

EDITS = {
    "edit": ("sed -i s/15/x/ a.txt; printf tail >> a.txt", {"a.txt": "modified"}),
    "same": ("touch a.txt; echo b > b.txt; cp src/c.txt t; mv t src/c.txt; ln -sf a.txt link", {}),
    "same folder": ("mv src s; mv s src; echo > t; rm t", {}),
    "mode": ("chmod +x b.txt", {"b.txt": "modified"}),
    "binary": ("head -c 5000 /dev/urandom > blob; printf '\\xff\\n' > latin", {"blob": "modified", "latin": "added"}),
    "line ends": ("printf 'a\\r\\nb\\rc\\f\\n' > b.txt; : > none", {"b.txt": "modified", "none": "added"}),
    "links": ("ln -sf src/c.txt link; ln -s $'\\xff' odd", {"link": "modified", "odd": "added"}),
    "link and file": ("rm link b.txt; echo x > link; ln -s a.txt b.txt", {"link": "modified", "b.txt": "modified"}),
    "moved folder": ("mv src/deep top", {"src/deep/d.txt": "deleted", "top/d.txt": "added"}),
    "remade folder": ("rm -r src; mkdir src; echo c > src/c.txt", {"src/deep/d.txt": "deleted"}),
    "empty folders": ("rmdir empty; mkdir -p new/inner", {"empty": "deleted", "new/inner": "added"}),
    "folder to file": ("rm -r src/deep; echo x > src/deep", {"src/deep": "added", "src/deep/d.txt": "deleted"}),
    "link to folder": ("rm link; mkdir link; echo x > link/x", {"link": "deleted", "link/x": "added"}),
    "odd names": (
        "for n in 'a b ' $'n\\nl' $'\\xff' 'q\"\\' é; do echo x > \"$n\"; done; : > 'e f'",
        dict.fromkeys(["a b ", "n\nl", "\udcff", 'q"\\', "é", "e f"], "added"),
    ),
}  # fmt: skip


def seen_inside(box, project):
    source = inspect.cleandoc("\n" + inspect.getsource(type(project).tree))
    code = f"import json, os, stat, types\nfrom pathlib import Path\n{source}\n"
    code += "print(json.dumps(tree(types.SimpleNamespace(path=Path.cwd()))))"
    return json.loads(box.run_code(code).check().stdout)


def assert_commit_and_patch_match(box, project):
    inside, patch, copy = seen_inside(box, project), box.diff(), project.copy()
    assert box.changes() == box.commit()
    assert project.tree() == inside
    # A patch can't remove an empty folder, which may be in a file's way.
    copy.sh(
        "find . -mindepth 1 -type d -empty -delete; git apply --allow-empty", stdin=patch.encode()
    )
    assert copy.tree(as_git=True) == project.tree(as_git=True)
    assert box.changes() == []


@pytest.mark.parametrize(("line", "expected"), EDITS.values(), ids=EDITS)
@pytest.mark.harmless
def test_an_edit_is_listed_and_comes_through_both_ways(project, listing, line, expected):
    before = project.tree()
    with project.open() as box:
        box.run(f"set -e; {line}").check()
        assert list(listing(box.changes()).items()) == sorted(expected.items())
        assert project.tree() == before
        assert_commit_and_patch_match(box, project)


@pytest.mark.parametrize("seed", range(6))
def test_after_random_edits_commit_and_git_apply_give_the_tree_seen_inside(project, seed):
    dice = random.Random(seed)

    def line():
        one, other = (
            shlex.quote("/".join(dice.choices(["src", "deep", "a b"], k=dice.randint(1, 3))))
            for _ in "12"
        )
        text = shlex.quote("\n".join(str(dice.randrange(150)) for _ in range(dice.randrange(200))))
        room = f'rm -rf {one}; mkdir -p "$(dirname {one})"'
        return dice.choice(
            [
                f"{room}; printf %s {text} > {one}",
                f"{room}; head -c 99 /dev/urandom > {one}",
                f"{room}; ln -s nowhere {one}",
                f"printf %s {text} > a.txt",
                f"sed -i '/{dice.randrange(10)}$/s/^/+/' a.txt",
                f"mkdir -p {one}",
                f"rm -rf {one}",
                f"mv -T {one} {other}",
                f"[ -f {one} ] && chmod +x {one}",
            ]
        )

    with project.open() as box:
        for _ in range(4):
            box.run("\n".join(line() for _ in range(12)))
            if changes := box.changes():
                assert (first := dice.choice(changes)) in box.commit(first.path)
            assert_commit_and_patch_match(box, project)


def test_a_diff_shows_only_the_lines_that_changed(project):
    project.sh("seq 50000 > big")
    with project.open() as box:
        box.run("sed -i -e '10s/.*/x/' -e '49000d' big").check()
        lines = box.diff().splitlines()[4:]
    assert [line for line in lines if line[0] in "+-"] == ["-10", "+x", "-49000"]


def test_changes_never_look_into_an_untouched_folder(project, listing, monkeypatch):
    with project.open() as box:
        box.run("echo x > b.txt").check()
        opened, real = [], os.open
        monkeypatch.setattr(os, "open", lambda *a, **k: opened.append(a[0]) or real(*a, **k))
        assert listing(box.changes()) == {"b.txt": "modified"}
    assert "b.txt" in opened
    assert not {"src", "a.txt"} & set(opened)


@pytest.mark.harmless
def test_a_scratch_workspace_is_all_added_and_has_nowhere_to_commit(listing):
    with Sandbox() as box:
        box.run("mkdir d; echo x > d/x").check()
        assert listing(box.changes()) == {"d/x": "added"}
        assert "+x\n" in box.diff()
        with pytest.raises(PolicyError, match='workspace="PATH"'):
            box.commit()


def test_a_read_only_workspace_has_no_changes(project):
    with project.open(workspace_mode="read") as box:
        assert (box.changes(), box.diff(), box.commit()) == ([], "", [])


def test_fifos_and_sockets_never_come_out(project, listing):
    with project.open() as box:
        box.run("rm b.txt; mkfifo b.txt pipe").check()
        box.run_code("import socket; socket.socket(socket.AF_UNIX).bind('sock')").check()
        assert listing(box.commit()) == {"b.txt": "deleted"}
    assert not {"b.txt", "pipe", "sock"} & set(os.listdir(project.path))


def test_files_come_out_whatever_their_modes_but_never_setuid(project, listing):
    with project.open() as box:
        box.run("rm -r src; mkdir src; echo hid > src/x; chmod 0 src/x src").check()
        box.run("echo x > tool; chmod 755 tool; chmod u+s tool")
        assert "+hid\n" in box.diff()
        assert listing(box.commit())["src/c.txt"] == "deleted"
        assert box.changes() == []
    modes = [(project / name).stat().st_mode & 0o7777 for name in ("src/x", "tool")]
    assert modes == [0, 0o755]


def test_a_layer_that_changes_meanwhile_never_leads_outside(project, tmp_path):
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/x").write_text("canary")
    flip = f"mkdir d; echo own > d/x; rm -r d; ln -s {tmp_path}/secret d; rm d"
    with project.open() as box:
        box.spawn(f"for n in $(seq 100); do {flip}; done", timeout=20)
        for _ in range(50):
            try:
                assert "canary" not in box.diff()
                box.commit()
            except SandboxError as error:
                assert "keeps changing" in str(error)
    assert {p.name: p.read_text() for p in (tmp_path / "secret").iterdir()} == {"x": "canary"}
