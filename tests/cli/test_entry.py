import os
import subprocess
import sys
from pathlib import Path

import pytest

from ringfence import __version__
from ringfence.cli.entry import COMMANDS
from ringfence.policy.fields import FIELDS


def cli(*arguments, **options):
    command = [sys.executable, "-m", "ringfence", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, **options)


def test_the_version_is_printed():
    assert cli("--version").stdout == f"ringfence {__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_its_help_has_examples(name):
    assert f"\n  {name} " in cli().stdout
    assert f"ringfence {name} " in cli(name, "--help").stdout.partition("Example")[2]


def test_every_field_has_a_flag():
    words = cli("run", "--help").stdout.split()
    assert {f"--{name.replace('_', '-')}" for name in FIELDS} <= set(words)


def test_the_manual_names_every_command():
    page = (Path(__file__).parents[2] / "docs/reference/command-line.md").read_text()
    assert [name for name in COMMANDS if f"ringfence {name}" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["docter"], 'did you mean "doctor"'),
        (["run"], "name a command"),
        (["run", "--memroy", "1g", "true"], "--memory"),
        (["run", "--timeout"], "--timeout"),
        (["run", "--memory", "256 potatoes", "true"], "is not a size"),
        (["run", "--preset", "strick", "true"], 'did you mean "strict"'),
        (["run", "--policy", "gone.toml", "true"], "gone.toml"),
        (["run", "--backend", "imaginary", "true"], "imaginary"),
        (["run", "--read", "\x1b[2J\nfake", "true"], r"\x1b[2J\nfake"),
    ],
)
def test_our_own_errors_are_one_line_and_status_125(arguments, message, tmp_path):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("ringfence: ")
    assert done.stderr.removesuffix("\n").isprintable()
    assert message in done.stderr
    assert "internal error" not in done.stderr


def test_run_loads_no_other_command_and_no_drawing(tmp_path):
    done = subprocess.run(
        [sys.executable, "-v", "-m", "ringfence", "run", "true"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "XDG_STATE_HOME": str(tmp_path / "state")},  # Pending sets get counted.
    )
    assert done.returncode == 0
    assert "import 'ringfence.cli.run'" in done.stderr
    unused = "cli.doctor batch verify approval changes guest.agent".split()
    for module in ("rich", "logging", *(f"ringfence.{name}" for name in unused)):
        assert f"import '{module}'" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "fork_servers"),
    [([], 1), (["--stack", "4MiB"], 1), (["--preload", "csv"], 2), (["--backend", "basic"], 1)],
)
def test_a_fork_server_starts_before_the_flags_are_read_and_is_used_or_ended(
    flags, fork_servers, tmp_path
):
    program = """if True:
        import sys
        from ringfence.cli import main

        def hear(event, details):
            if event == "os.posix_spawn" and details[1][-1] == "guest.fork_server":
                print("late" if "click" in sys.modules else "early", flush=True)

        sys.addaudithook(hear)
        main()
    """
    argv = [sys.executable, "-c", program, "run", *flags, "echo", "ran"]
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stdout.split() == ["early", *["late"] * (fork_servers - 1), "ran"], done.stderr
