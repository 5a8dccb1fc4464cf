"""A real terminal: a tmux pane with the user's own shell in it."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import leftovers
import pytest

PROMPT = "outside$"
FLAGS = (
    "alternate_on cursor_flag insert_flag keypad_cursor_flag keypad_flag mouse_any_flag "
    "mouse_sgr_flag wrap_flag scroll_region_upper scroll_region_lower"
).split()


class Pane:
    def __init__(self, socket):
        self.socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def ask(self, *names):
        return self.tmux("display", "-p", " ".join(f"#{{{name}}}" for name in names)).strip()

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, line):
        self.press("-l", "--", line + "\r")

    def lines(self, *flags):
        text = self.tmux("capture-pane", "-p", "-J", *flags)
        return [line.rstrip() for line in text.rstrip().splitlines()] or [""]

    def until(self, condition):
        assert leftovers.eventually(lambda: bool(condition(self.lines())), seconds=20), "\n".join(
            self.lines()
        )

    def shows(self, line):
        self.until(lambda lines: line in lines)

    def prompts(self, prompt):
        self.until(lambda lines: lines[-1].startswith(prompt))

    def start(self, *arguments, tail=""):
        """Type a ringfence command, from a script so that the screen doesn't show its text."""
        line = shlex.join([sys.executable, "-m", "ringfence", *arguments])
        script = Path(self.socket).with_name("line")
        script.write_text(f"{line} {tail}\nprintf '\\nstatus %s\\n' $?\n")
        self.type(f". {script}")

    def ends(self, status=0):
        self.until(lambda lines: lines[-2:] == [f"status {status}", PROMPT])

    def state(self):
        modes = subprocess.check_output(["stty", "-g", "-F", self.ask("pane_tty")])
        return modes, self.ask(*FLAGS)

    def ringfence(self):
        return leftovers.descendants(self.ask("pane_pid"))[0]


@pytest.fixture
def pane(tmp_path, monkeypatch):
    leftovers.require("tmux")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RINGFENCE_POLICY", raising=False)
    with tempfile.TemporaryDirectory() as folder:  # A socket's path has to be short.
        pane = Pane(f"{folder}/tmux")
        # With no line editor, this shell puts right nothing that a run leaves wrong.
        shell = ["env", f"PS1={PROMPT} ", "HISTFILE=", "bash", "--norc", "--noediting"]
        pane.tmux("new-session", "-d", "-x", "100", "-y", "30", *shell)
        try:
            pane.shows(PROMPT)
            pane.found = pane.state()
            yield pane
        finally:
            pane.tmux("kill-server")
