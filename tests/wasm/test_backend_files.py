"""A policy's paths as preopened folders, and the file operations on them."""

import os

import pytest

import ringfence
from ringfence import Policy, Sandbox, Unavailable, state

WASM = Policy(isolation="wasm")


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "a.txt").write_text("old\n")
    (tmp_path / "canary").write_text("outside")
    return folder


def outcome(code, **fields):
    """The last line of the error, or the output."""
    result = ringfence.run_code(f"import os\n{code}", WASM, **fields)
    return result.stderr.splitlines()[-1] if result.stderr else result.stdout


def test_a_path_has_the_permission_that_it_was_granted(project):
    file = project / "a.txt"
    read, write = f"print(open('{file}').read(), end='')", f"open('{file}', 'w').write('new')"
    assert outcome(read).startswith("FileNotFoundError")
    assert outcome(read, read=[project]) == outcome(read, read=[file]) == "old\n"
    for fields in (
        {"read": [project]},
        {"read": [file]},
        {"workspace": project, "workspace_mode": "read"},
        {"workspace": project, "read_only": True},
    ):
        assert outcome(write, **fields).startswith("PermissionError")
    assert outcome(write, workspace=project) == ""
    assert file.read_text() == "old\n"
    assert outcome(write, write=[project]) == ""
    assert file.read_text() == "new"


@pytest.mark.parametrize("call", ["link", "rename"])
def test_a_readable_file_cannot_be_taken_to_where_it_is_writable(project, tmp_path, call):
    (out := tmp_path / "out").mkdir()
    code = f"os.{call}('{project}/a.txt', '{out}/a')"
    assert outcome(code, read=[project], write=[out]).startswith("PermissionError")
    assert outcome(code, write=[project, out]) == ""


def test_a_file_that_is_rewritten_is_no_longer_setuid(project):
    (project / "a.txt").chmod(0o4600)
    assert outcome(f"open('{project}/a.txt', 'w').write('new')", write=[project]) == ""
    assert (project / "a.txt").stat().st_mode & 0o7777 == 0o600


def test_read_only_leaves_the_temp_folder_and_the_given_files():
    code = "open('/tmp/a', 'w').write(open('given').read()); open('a', 'w')"
    last = outcome(code, read_only=True, files={"given": "x"})
    assert last.startswith("PermissionError")
    assert last.endswith("'a'")


def test_changes_are_reviewed(project):
    with Sandbox(WASM, workspace=project) as box:
        box.run_code("open('a.txt', 'w').write('wrong')").check()
        box.rollback()
        assert box.changes() == []
        box.run_code("open('a.txt', 'w').write('new\\n')").check()
        assert "-old\n+new\n" in box.diff()
        box.commit()
    assert (project / "a.txt").read_text() == "new\n"


def test_a_protected_file_in_an_overlay_is_not_committed(project):
    (project / ".envrc").write_text("old")
    with Sandbox(WASM, workspace=project) as box:
        box.run_code("open('.envrc', 'w').write('new'); open('b', 'w')")
        box.commit()
    assert (project / "b").exists()
    assert (project / ".envrc").read_text() == "old"


def test_an_elevation_opens_more_for_a_while(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    code = "import os; print(open('kept').read(), open(os.path.expanduser('~/a.txt')).read())"
    with Sandbox(WASM, approve=lambda request: True) as box:
        box.files.write("kept", "kept")
        assert "FileNotFoundError" in box.run_code(code).stderr
        with box.elevate("to read", 30, read=[project / "a.txt"]):
            assert box.run_code(code).stdout == "kept old\n\n"
        assert "FileNotFoundError" in box.run_code(code).stderr


def test_file_operations_snapshots_and_forks(project, tmp_path):
    with Sandbox(WASM) as box:
        box.files.write("bin/tool", "text", mode=0o755)
        box.files.upload(project, "copy")
        box.files.move("copy/a.txt", "/tmp/deep/b.txt")
        assert box.files.read_text("/tmp/deep/b.txt") == "old\n"
        box.files.remove("copy")
        box.files.write("big", big := os.urandom(10 << 20))
        assert box.files.read("big") == big
        box.files.remove("big")
        box.run_code("import os; os.symlink('bin/tool', 'link')").check()
        assert box.files.list() == ["bin", "link"]
        assert box.files.stat("link").is_symlink
        box.files.download("bin", tmp_path / "bin")
        saved = box.snapshot(tmp_path / "saved")
        with box.fork() as branch:
            assert branch.files.read("link") == b"text"
        with pytest.raises(FileNotFoundError):
            box.files.read("/etc/passwd")
        with pytest.raises(OSError, match="granted path"):
            box.files.remove("/tmp")
    assert (tmp_path / "bin/tool").read_text() == "text"
    with Sandbox(WASM, snapshot=saved) as box:
        assert box.files.stat("bin/tool").mode == 0o755
    code = "open('out.txt', 'w').write(open('in/a').read())"
    result = ringfence.run_code(code, WASM, files={"in/a": "x"}, collect=["**/*.txt"])
    assert result.files == {"out.txt": b"x"}


def test_no_link_leads_a_program_or_a_file_operation_out(project, tmp_path):
    (project / "absolute").symlink_to(tmp_path)
    with Sandbox(WASM, workspace=project, workspace_mode="write") as box:
        box.run_code("import os; os.symlink('..', 'up'); os.symlink('.', 'here')").check()
        assert box.files.read_text("here/a.txt") == "old\n"
        for way in ("up", "absolute", "..", "here/.."):
            for call in (
                box.files.read,
                box.files.stat,
                box.files.remove,
                box.files.mkdir,
                lambda path: box.files.write(path, "changed"),
                lambda path: box.files.move(path, "taken"),
                lambda path: box.files.move("a.txt", path),
            ):
                with pytest.raises(PermissionError):
                    call(f"{way}/canary")
            assert "PermissionError" in box.run_code(f"open('{way}/canary')").stderr
            assert "not permitted" in box.run([f"{way}/canary"]).stderr
            assert "not permitted" in box.run(["a.txt"], cwd=way).stderr
    assert ringfence.run_code("", WASM, workspace=project, collect=["up/canary"]).files == {}
    assert (tmp_path / "canary").read_text() == "outside"


def test_file_operations_cannot_write_what_programs_cannot(project):
    with Sandbox(WASM, read=[project]) as box:
        assert box.files.list(project) == ["a.txt"]
        for call in (box.files.remove, lambda path: box.files.write(path, "new")):
            with pytest.raises(OSError, match="Read-only"):
                call(project / "a.txt")


def test_a_granted_folder_that_was_replaced_is_not_opened(project, tmp_path):
    with Sandbox(WASM, write=[project]) as box:
        code = f"import os; print(os.listdir('{project}'))"
        assert box.run_code(code).stdout == "['a.txt']\n"
        project.rename(tmp_path / "moved")
        project.symlink_to(".")
        result = box.run_code(code)
    assert (result.exit_code, result.stdout) == (126, "")


def test_hide_holds_in_an_overlay_and_is_refused_elsewhere(project):
    assert "old" in outcome("print(open('a.txt').read())", workspace=project)
    assert "old" not in outcome("print(open('a.txt').read())", workspace=project, hide=["a.txt"])
    for fields in (
        {"read": [project]},
        {"workspace": project, "workspace_mode": "write"},
        {"workspace": project, "read": [project.parent]},
    ):
        with pytest.raises(Unavailable, match=r"^hide: .*a\.txt"):
            outcome("", hide=[project / "a.txt"], **fields)


def test_a_folder_with_credentials_is_refused_unless_they_are_named(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    (project / ".ssh").mkdir()
    with pytest.raises(Unavailable, match=r"^read: .*\.ssh"):
        outcome("", read=[project])
    assert outcome("", read=[project, project / ".ssh"]) == ""


def test_a_writable_folder_with_protected_files_is_refused_unless_they_are_named(project):
    (project / ".envrc").touch()
    with pytest.raises(Unavailable, match=r"^workspace: .*\.envrc"):
        outcome("", workspace=project, workspace_mode="write")
    assert outcome("", workspace=project, workspace_mode="write", write=[project / ".envrc"]) == ""


def test_nothing_is_read_only_inside_a_writable_folder(project):
    with pytest.raises(Unavailable, match=r"^read: .*unchanged"):
        outcome("", write=[project.parent], read=[project])
    with pytest.raises(Unavailable, match=r"^workspace: .*unchanged"):
        outcome("", write=[project.parent], workspace=project)


def test_the_compile_cache_is_never_writable():
    root = state.state_root()
    for path in (root, f"{root}/wasm", os.path.dirname(root)):
        with pytest.raises(ringfence.RingfenceError, match=r"^write: .*ringfence"):
            outcome("", write=[path])


@pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege")
def test_a_file_granted_through_a_link_leaves_the_link_alone(project, tmp_path):
    (link := project / "link").symlink_to(canary := tmp_path / "canary")
    assert outcome(f"print(open('{canary}').read())", read=[project, link]) == "outside\n"
    assert link.is_symlink()
