"""Of Python's installation, and under `dev` of other tools', a sandbox reads only what runs."""

import os
import shutil
import sys
import venv

import pytest

import ringfence
from ringfence import Policy, Sandbox
from ringfence.paths import nearest
from ringfence.plan import python_files
from ringfence.plan.access import resolve_access
from ringfence.plan.system import Interpreter
from ringfence.policy import installations

SECRET = "CANARY"
KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n"
SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"


def make(top, files):
    """Write each file, with a secret unless it has a text. Returns the paths of the secrets."""
    files = files if isinstance(files, dict) else dict.fromkeys(files, SECRET)
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
        (top / name).chmod(0o755 if text.startswith("#!") else 0o644)
    return [str(top / name) for name, text in files.items() if SECRET in text]


def readable(run, paths):
    """Those of `paths` whose secret can be read."""
    return run(["grep", "-ls", SECRET, *paths]).stdout.splitlines()


@pytest.fixture
def top(tmp_path):
    return tmp_path.resolve()


@pytest.fixture
def env(top):
    """A virtual environment with one installed package, and a project installed editable."""
    venv.create(env := top / "env", symlinks=True)
    make(env / SITE, {
        "plain/__init__.py": "", "plain/data.json": "1", "NOTICE": "2",
        "plain-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: plain\nVersion: 1\n",
        "plain-1.dist-info/RECORD": "NOTICE,,\n../../../share/plain/data,,\n",
        "space_out-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: space-out\nVersion: 1\n",
        "project.pth": f"{top}/project/src\n",
    })  # fmt: skip
    make(env, {"share/plain/data": "3", "bin/tool": f"#!{env}/bin/python\nimport app; print(4)"})
    make(top / "project/src", {
        "app/__init__.py": "", "app/pages/a.html": "5", "app/.env.example": "6", "single.py": "",
        "space/out/code.py": "", "space/out/data.txt": "7", "scripts/load.py": "",
    })  # fmt: skip
    return env


def leave_secrets(env):
    return [
        *make(env, ["pip.conf", ".env", "notes.txt", "keys/a", "share/mine", "share/plain/mine"]),
        *make(env, ["bin/activate", "bin/activate.fish", "bin/Activate.ps1", "bin/notes"]),
        *make(env, {"bin/postactivate": f"#!/bin/sh\n{SECRET}", "lib/mine": SECRET}),
        *make(env / SITE, [".env", "mine.json", "plain-1.dist-info/direct_url.json"]),
        *make(env.parent / "project/src", [".env", "rows.csv", "data/a.csv", "scripts/rows.csv"]),
        *make(env.parent / "project/src/app", [".env", "pages/.env.local", "secrets.yaml"]),
        *make(env.parent / "project/src/app", {"tls.key": KEY, ".aws/credentials": SECRET}),
    ]


@pytest.mark.parametrize("read_only", [False, True])
def test_python_works_and_shows_none_of_the_users_files(backend, top, env, read_only):
    secrets, python = leave_secrets(env), env / "bin/python"
    with Sandbox(python=python, read=top, read_only=read_only) as box:
        assert readable(box.run, secrets) == secrets
    code = f"""if True:
        import importlib.metadata, importlib.resources as r, single, scripts.load, space.out.code
        assert importlib.metadata.distribution("plain").read_text("direct_url.json") is None
        print(r.files("plain").joinpath("data.json").read_text())
        print(open("{env / SITE}/NOTICE").read(), open("{env}/share/plain/data").read())
        for package, name in ("app", "pages/a.html"), ("app", ".env.example"):
            print(r.files(package).joinpath(name).read_text())
        print(open(space.out.code.__file__.replace("code.py", "data.txt")).read())
    """
    with Sandbox(python=python, read_only=read_only) as box:
        assert readable(box.run, secrets) == []
        assert box.run(["grep", "-rls", SECRET, str(top)]).stdout == ""
        for result in (box.run_code(code), box.run(["python", "-c", code])):
            assert result.check().stdout.split() == list("123567")
        assert box.run("tool").stdout == "4\n"
        box.run("python -m venv --without-pip $TMPDIR/v && . $TMPDIR/v/bin/activate").check()


def test_what_the_user_adds_between_runs_is_judged_too(backend, top, env):
    def run(command):
        return ringfence.run(command, python=env / "bin/python")

    make(env / SITE, ["plain-1.dist-info/direct_url.json"])
    run("tool").check()
    secrets = [*make(env, [".env"]), *make(top / "project/src", [".env", "app/.env"])]
    make(top / "project/src", {"later.py": ""})
    make(env / SITE, {"installed/__init__.py": ""})
    assert readable(run, secrets) == []
    run("python -c 'import later, installed'").check()


@pytest.mark.only("native", "landlock")
@pytest.mark.parametrize("read_only", [False, True])
def test_a_file_stays_withheld_when_an_editor_saves_it(backend, top, env, read_only):
    secrets = [*make(env, ["pip.conf"]), *make(top / "project/src", [".env", "app/.env"])]
    with Sandbox(python=env / "bin/python", read_only=read_only) as box:
        box.run("tool").check()
        for path in secrets:
            os.replace(*make(top, ["saved"]), path)
        assert readable(box.run, secrets) == []
        assert not box.run(["touch", f"{top}/project/src/app/new.py"]).ok


def test_a_file_there_can_be_named_and_a_module_can_be_hidden(backend, top, env):
    secrets = make(env, ["pip.conf", "keys/a", "keys/b"])
    secrets += make(top / "project/src", {"single.py": f"# {SECRET}"})
    with Sandbox(python=env / "bin/python", read=secrets[:2]) as box:
        assert readable(box.run, secrets) == [*secrets[:2], secrets[3]]
    with Sandbox(python=env / "bin/python", hide=secrets[3]) as box:
        assert readable(box.run, secrets) == []


def test_pip_lists_and_installs_beside_a_withheld_origin(backend, top, env):
    pip = pytest.importorskip("pip")
    shutil.copytree(pip.__path__[0], env / SITE / "pip")
    leave_secrets(env)
    wheel = top / "wheel"
    make(wheel, {
        "plain/__init__.py": "print(2)", "plain-2.dist-info/RECORD": "",
        "plain-2.dist-info/METADATA": "Metadata-Version: 2.1\nName: plain\nVersion: 2\n",
        "plain-2.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    })  # fmt: skip
    with Sandbox(python=env / "bin/python") as box:
        box.files.upload(shutil.make_archive(wheel, "zip", wheel), "plain-2-py3-none-any.whl")
        assert "plain==1" in box.run("python -m pip list --format freeze").check().stdout.split()
        box.run("python -m pip install --no-index plain-2-py3-none-any.whl").check()
        assert box.run("python -c 'import plain'").stdout == "2\n"


@pytest.mark.parametrize("place", [".venv", ".tools/env"])
def test_python_runs_from_a_hidden_dot_entry_of_the_home_folder(backend, top, monkeypatch, place):
    venv.create(env := top / place, symlinks=True)
    secrets = make(top, [f"{place}/pip.conf", f"{place}/bin/activate", ".tools/token", "notes"])
    secrets += make(env / SITE, {"a.py": "print(1)", "a-1.dist-info/direct_url.json": SECRET})
    monkeypatch.setenv("HOME", str(top))
    with Sandbox(python=env / "bin/python", write=top) as box:
        assert readable(box.run, secrets) == [f"{top}/notes"]
        assert box.run("python -m a").check().stdout == "1\n"
        box.run(f"echo x >> {env / SITE}/a.py")
    assert (env / SITE / "a.py").read_text() == "print(1)"


def test_dev_runs_tools_and_shows_none_of_their_settings(backend, top, monkeypatch):
    node, conda = top / ".nvm/versions/node/v22", top / "miniconda"
    secrets = [
        *make(top / ".nvm", [".npmrc", ".cache/a", "versions/node/v20/etc/npmrc"]),
        *make(node, ["etc/npmrc", "lib/node_modules/npm/npmrc", "notes"]),
        *make(conda, [".condarc", "condarc", "condarc.d/a.yml", "pip.conf", "conda-meta/history"]),
        *make(conda, ["envs/other/lib/a.py", "pkgs/urls.txt", "etc/conda/activate.d/a.sh"]),
        *make(conda, ["bin/activate", f"{SITE}/a-1.dist-info/direct_url.json"]),
        *make(top / ".pyenv/versions/conda", [".condarc", "envs/other/bin/a"]),
        *make(top / ".cargo", ["credentials.toml", "config.toml", "registry/a"]),
        *make(top / "bin", [".env"]),
    ]
    tools = [node, top / ".nvm/versions/node/v20", conda, top / ".pyenv/versions/conda"]
    for prefix in (*tools, top / ".cargo"):
        make(prefix, {"bin/tool": f"#!/bin/sh\ncat {prefix}/lib/data", "lib/data": "ok"})
    make(top, {".pyenv/shims/a": "", ".nvm/nvm.sh": "printf nvm"})
    folders = [node / "bin", conda / "bin", top / ".pyenv/shims", top / ".cargo/bin", top / "bin"]
    monkeypatch.setenv("PATH", ":".join(map(str, [*folders, "/usr/bin", "/bin"])))
    monkeypatch.setenv("NVM_DIR", str(top / ".nvm"))
    dev = Policy.preset("dev")
    with Sandbox(policy=dev.merge(read=top)) as box:
        assert readable(box.run, secrets) == secrets
    with Sandbox(policy=dev) as box:
        assert readable(box.run, secrets) == []
        script = ". $NVM_DIR/nvm.sh; tool" + "".join(f"; {prefix}/bin/tool" for prefix in tools)
        assert box.run(script).check().stdout == "nvm" + "ok" * 5


def test_dev_withholds_what_joins_a_version_after_the_policy_is_made(top, monkeypatch):
    make(top, ["pyenv/shims/a", "pyenv/versions/3/bin/a"])
    monkeypatch.setenv("PATH", f"{top}/pyenv/shims")
    dev = Policy.preset("dev")
    assert f"{top}/pyenv/versions" in dev.read and not resolve_access(dev).installed
    secrets = make(top, ["pyenv/versions/3/pip.conf"])
    assert set(secrets) <= set(resolve_access(dev).withheld)


def shown(python, paths):
    """Those of `paths` that a sandbox with no grants would get."""
    chosen = python_files.PythonFiles(python).select(resolve_access(Policy()))
    places = {*chosen.paths, *chosen.withheld}
    return [path for path in paths if nearest(path, places) in chosen.paths]


def test_a_conda_prefix_shows_only_its_parts(top):
    needed = make(top, ["lib/libz.so", f"{SITE}/a/data", "ssl/cacert.pem", "share/terminfo/x"])
    needed += make(top, {"bin/python": f"#!{SECRET}", "bin/pydoc3": f"#!{SECRET}"})
    others = make(top, [".condarc", "envs/a/lib/b", "pkgs/a", "conda-meta/history", "bin/notes"])
    others += make(top, ["etc/conda/activate.d/a.sh", "mine/a", "lib/.env"])
    python = Interpreter(f"{top}/bin/python", [str(top)] * 3, [str(top / SITE)], None)
    assert shown(python, needed + others) == needed


def test_a_folder_on_the_path_is_no_package_even_with_an_init_file(top):
    needed = make(top, ["src/__init__.py", "src/a/__init__.py", "src/a/data", "mapped/data"])
    others = make(top, ["src/rows.csv", "mapped/.env"])
    mapped = str(top / "mapped")
    assert shown(Interpreter("", [], [f"{top}/src", mapped], None, (mapped,)), needed + others) == (
        needed
    )


def test_a_link_left_in_an_installation_shows_nothing(top):
    secrets = make(top, ["letters/__init__.py"])
    make(top, {"prefix/bin/python": "", "src/a.py": ""})
    for name in ("prefix/share", "src/letters"):
        os.symlink(top / "letters", top / name)
    python = Interpreter(f"{top}/prefix/bin/python", [f"{top}/prefix"], [f"{top}/src"], None)
    assert shown(python, secrets) == []


def test_many_modules_and_unsearched_folders_keep_their_secrets(top, monkeypatch):
    needed = make(top, [f"m{number}.py" for number in range(python_files.MAX_PARTS + 1)])
    needed += make(top, ["a/__init__.py"])
    others = make(top, ["rows.csv", "a/deep/.env"])
    monkeypatch.setattr(installations, "MAX_SEARCHED", len(needed) + 2)
    assert shown(Interpreter("", [], [str(top)], None), needed + others) == needed
