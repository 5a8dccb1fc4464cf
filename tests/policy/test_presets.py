import os

import pytest

from ringfence import Policy


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GIT_", "XDG_", "RUSTUP_", "NVM_", "UV_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def dev(home, monkeypatch):
    """Make these programs under the home folder, and return "dev" for a PATH of these folders."""

    def dev(path, *programs):
        for program in programs:
            (home / program).parent.mkdir(parents=True, exist_ok=True)
            (home / program).touch(0o755)
        monkeypatch.setenv("PATH", ":".join(str(home / folder) for folder in path))
        return Policy.preset("dev")

    return dev


def granted(policy):
    return {os.path.relpath(path) for path in policy.read}


def test_strict_allows_one_small_process_that_changes_nothing():
    policy = Policy.preset("strict")
    assert (policy.isolation, policy.read_only, policy.noexec) == ("container", True, True)
    assert (policy.memory, policy.cpu_time, policy.timeout, policy.processes) == (2**26, 5, 10, 1)


@pytest.mark.parametrize("name", ["dev", "service"])
def test_presets_for_long_work_have_no_limits_per_run(name):
    policy = Policy.preset(name)
    assert (policy.timeout, policy.cpu_time, policy.output) == (None, None, None)
    assert policy.memory >= 2**30


def test_dev_reads_tools_with_their_installations(dev):
    policy = dev(
        [".pyenv/shims", ".nvm/versions/node/v22/bin", ".cargo/bin"],
        *(".pyenv/shims/python", ".pyenv/versions/3.12/bin/python", ".pyenv/.git/HEAD"),
        *(".nvm/versions/node/v22/bin/node", ".nvm/versions/node/v22/lib/npm"),
        *(".cargo/bin/rustup", ".cargo/credentials.toml", ".rustup/settings.toml"),
        ".rustup/update-hashes/stable",
    )
    assert granted(policy) == {
        *(".pyenv/shims", ".pyenv/versions", ".cargo/bin", ".rustup/settings.toml"),
        ".rustup/update-hashes",
        *(".nvm/versions/node/v22/bin", ".nvm/versions/node/v22/lib"),
    }


def test_dev_follows_links_to_a_tools_venv_and_its_interpreter(dev, home):
    tool, python = ".local/share/uv/tools/black", ".local/share/uv/python/3.12"
    dev([], f"{tool}/bin/black", f"{tool}/pyvenv.cfg", f"{python}/bin/python", f"{python}/lib/os")
    (home / tool / "bin/python").symlink_to(home / python / "bin/python")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/black").symlink_to(home / tool / "bin/black")
    assert granted(dev([".local/bin"])) == {
        *(".local/bin", f"{tool}/bin", f"{tool}/pyvenv.cfg", f"{python}/bin", f"{python}/lib")
    }


def test_dev_never_grants_a_folder_that_holds_more_than_tools(dev, home):
    (home / "alias").symlink_to(home)
    policy = dev(
        ["/", "/usr/bin", "/bin", "..", ".", "alias", "gone", "bin", ".local/bin", "work/bin"],
        *("bin/a", "lib/a", ".local/bin/a", ".local/lib/a", ".local/share/diary"),
        *("work/bin/a", "work/lib/a", "work/.git/HEAD", "work/.env"),
    )
    assert granted(policy) == {"bin", ".local/bin", ".local/lib", "work/bin", "work/lib"}


def test_a_planted_link_does_not_open_a_folder_of_documents(dev, home):
    dev([], ".venv/pyvenv.cfg", ".venv/bin/a", "letters/one")
    (home / "letters/one").chmod(0o644)
    (home / ".venv/bin/python").symlink_to(home / "letters/one")
    (home / ".venv/bin/all").symlink_to(home / "letters")
    (home / ".venv/lib").symlink_to(home / "letters")
    assert granted(dev([".venv/bin"])) == {".venv/bin", ".venv/pyvenv.cfg"}


def test_dev_leaves_tools_writable_where_the_user_allows_writing(dev):
    policy = dev(["app/.venv/bin"], "app/.venv/bin/a", "app/.venv/lib/a")
    assert granted(policy) == {"app/.venv/bin", "app/.venv/lib"}
    assert granted(policy.replace(workspace="app")) == set()
    assert granted(policy.replace(write="app/.venv")) == set()
    assert granted(policy.merge(read="app/.venv").replace(workspace="app")) == {"app/.venv"}


def test_dev_forces_no_identity_on_git(home):
    (home / ".gitconfig").write_text("[user]\nname = Ada L\nemail = ada@example.com\n")
    policy = Policy.preset("dev")
    assert policy.git_settings and not policy.env
