"""ringfence as a newcomer gets it: built, installed outside the checkout, and used.

Three installs cover each installer, source and Python; RINGFENCE_TEST_INSTALLS=all makes all 18.
They need the package index, and `.ci/install-pythons`. Run by root, they are done as `nobody`.
"""

import itertools
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import leftovers
import pytest
from hosts import verdict

ROOT = Path(__file__).parents[2]
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
NOBODY = 65534
INSTALLS = [("pip", "wheel", "3.11"), ("pipx", "wheel", "3.12"), ("uv", "git", "3.13")]
if os.environ.get("RINGFENCE_TEST_INSTALLS") == "all":
    INSTALLS = [
        *itertools.product(("pip", "pipx", "uv"), ("wheel", "git"), ("3.11", "3.12", "3.13"))
    ]
TO_REACH_THE_INDEX = re.compile(
    r"(?i)PIP_.*|SSL_CERT_.*|.*_proxy|UV_(.*INDEX.*|NATIVE_TLS|SYSTEM_CERTS)"
)
WHOSE = "import importlib.util as i, sys; print(sys.prefix, bool(i.find_spec('mine')), bool(i.find_spec('tree_sitter_bash')))"
RESTRICTED = (
    "import ringfence; print(ringfence.run_code('print(6 * 7)', restricted=True).stdout, end='')"
)


class User:
    """An ordinary user, with an empty home and the system's PATH."""

    def __init__(self, home, shared):
        self.home = home
        home.mkdir()
        if os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
        self.env = {k: v for k, v in os.environ.items() if TO_REACH_THE_INDEX.fullmatch(k)}
        self.env |= {"HOME": str(home), "LANG": "C.UTF-8", "XDG_CACHE_HOME": f"{shared}/cache"}
        self.env["PIPX_SHARED_LIBS"] = f"{shared}/pipx"
        self.env["PATH"] = f"{home}/.local/bin:{SYSTEM_PATH}"

    def run(self, script, *arguments):
        who = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        command = ["bash", "-ec", script, "bash", *map(str, arguments)]
        done = subprocess.run(
            command, env=self.env, cwd=self.home, input="", capture_output=True, text=True, **who
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout


@pytest.fixture(scope="module")
def shared():
    """A folder with a git repository of the sources, a wheel built from it, and the installers."""
    verdict.require(leftovers.missing("git", "pipx", "uv"))
    with tempfile.TemporaryDirectory(prefix="ringfence-install-") as name:
        top = Path(name).resolve()
        top.chmod(0o755)
        maker = User(top / "shared", top / "shared")
        junk = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "src", top / "sources/src", ignore=junk)
        for file in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / file, top / "sources")
        shutil.copy(shutil.which("uv"), top)  # Root's own may be where nobody else can read it.
        maker.run(
            """cp -r ../sources repository; cd repository; git init -q; git add .
            git -c user.name=test -c user.email=test@example.com commit -qm sources
            ../../uv build -q --wheel --python /usr/bin/python3 --out-dir .."""
        )
        yield maker.home


def test_the_wheel_holds_every_file_of_the_package(shared):
    [wheel], sources = shared.glob("*.whl"), shared.parent / "sources/src"
    wanted = {str(path.relative_to(sources)) for path in sources.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert {Path(name).suffix for name in wanted} >= {".js", ".wit", ".apparmor", ".typed"}


def test_no_extra_of_the_wheel_asks_the_index_for_our_name(shared):
    with zipfile.ZipFile(next(shared.glob("*.whl"))) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/METADATA"))
        needed = re.findall(r"(?m)^Requires-Dist: ([\w.-]+)", archive.read(name).decode())
    assert needed.count("docker") > 2 and "ringfence" not in needed


def install(user, installer, source, python, uv):
    """Returns the environment that ringfence went into. Compiling it all would only take time."""
    if installer == "pip":
        user.run('"$1" -m venv env; env/bin/pip install -q --no-compile "$2"', python, source)
        return user.home / "env"
    if installer == "pipx":
        user.env["PIPX_HOME"] = f"{user.home}/pipx"
        user.run('pipx install --pip-args=--no-compile --python "$1" "$2"', python, source)
        return user.home / "pipx/venvs/ringfence"
    user.run('"$1" tool install -q --python "$2" "$3"', uv, python, source)
    return user.home / ".local/share/uv/tools/ringfence"


@pytest.mark.timeout(300)  # With no cache, it downloads every dependency.
@pytest.mark.parametrize(("installer", "kind", "version"), INSTALLS)
def test_the_main_job_runs_after_an_install(shared, installer, kind, version):
    python = shutil.which(f"python{version}", path=SYSTEM_PATH)
    if not python:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"python{version} is not installed")
    user = User(shared.parent / f"{installer}-{kind}-{version}", shared)
    host = "localhost" * (installer == "pipx")  # Debian's takes no URL without a host.
    url = f"git+file://{host}{shared}/repository"
    source = next(shared.glob("*.whl")) if kind == "wheel" else url
    env = install(user, installer, source, python, shared.parent / "uv")
    user.run("mkdir project; echo old > project/a.txt")
    start = "cd project; " + ". ../env/bin/activate; " * (installer == "pip")

    edit = "print(6 * 7); open('a.txt', 'w').write('new\\n')"
    shown = user.run(start + 'ringfence run -- python -c "$1"; cat a.txt; ringfence diff', edit)
    assert shown.startswith("42\nold\n") and shown.endswith("-old\n+new\n")
    assert user.run(start + "ringfence commit; cat a.txt") == "new\n"

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    shown = user.run(
        start + '"$1/bin/python" -c "import sys; print(sys.version)\n$2"', env, example
    )
    assert shown.startswith(version) and "\n42\n" in shown

    restricted = f'{env}/bin/python -c "{RESTRICTED}"'
    advice = user.run(f"{restricted} 2>&1 || true").split("run: ")[-1]
    user.run(f'PATH=$PATH:"$1"; {advice}', shared.parent)
    assert user.run(restricted) == "42\n"

    def inside(before=""):
        return user.run(start + before + 'ringfence run -- python -c "$1"', WHOSE).split()

    if installer == "pip":
        assert inside() == [str(env), "False", "True"]
        return
    # As a tool, it lends the user's Python, and none of its own packages.
    usual = user.run('"$(command -v python || command -v python3)" -c "$1"', WHOSE).split()
    assert inside() == usual
    user.run("python3 -m venv --without-pip own; cd own/lib/*/site-packages; touch mine.py")
    assert inside(". ../own/bin/activate; ") == [f"{user.home}/own", "True", "False"]
