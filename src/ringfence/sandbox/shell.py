"""The persistent shell: an interactive bash that reads requests from the side channel."""

from __future__ import annotations

import os
import re
import signal
from typing import TYPE_CHECKING

from ringfence.guest.wire import SIDE_IN, SIDE_OUT
from ringfence.policy import RunLimits
from ringfence.result import Result
from ringfence.sandbox import job_specs
from ringfence.sandbox.repl import ReplProcess
from ringfence.sandbox.session import OnOutput

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob

_SIZE = (50, 200)
_PLAIN = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat"}
# Descriptors clear of the numbers that scripts pick, and of those that bash hands out.
_TERMINAL, _ANSWERS = 14, 15
_START = f"PS1= exec bash --noprofile --norc --noediting -i +H <&{SIDE_IN} {SIDE_IN}<&-"
# Outside a request, prompts and notices go nowhere. A pager whose output is a pipe doesn't wait.
_GREETING = f"""\
exec {_TERMINAL}>&1 {_ANSWERS}>&{SIDE_OUT} {SIDE_OUT}>&- >/dev/null 2>&1
set +o history; unset HISTFILE MAILCHECK
__ringfence_status() {{ return "$1"; }}
less() {{ command less "$@" | cat; }}; more() {{ command more "$@" | cat; }}
""".encode()
# `&& :` keeps `set -e` from taking the status of the whole line for a failure.
_REQUEST = (
    '__ringfence_end[0]=; __ringfence_status %d "${__ringfence_end[1]-}" '
    '&& : "${__ringfence_end[1]-}"; '
    f"\\builtin %s$'%s%s' <%s >&{_TERMINAL} 2>&1 {_TERMINAL}>&- {_ANSWERS}>&- && :\n"
).encode()
# Bash crashes if `eval` turns on line editing, but not if a sourced file does.
_EVAL, _SOURCE = b"eval -- ", b". /dev/fd/16 16<<<"
_MAY_EDIT = re.compile(r"""o\s+["']?(?:vi|emacs)\b""")
# `eval` overwrites `$_`, so it is saved from within, unless the line could take that for its own.
_SAVE_STATUS = rb'\n{ __ringfence_end=("$?" "$_"); } 2>/dev/null'
_MAY_GO_ON = re.compile(r"<<|(?:[\\|]|&&|\(\))\s*\Z")
_MAY_SET_E = re.compile(r"\bset\s+(?:-\w+\s+)*-\w*e|errexit")
_NEEDS_ESCAPE = re.compile(rb"[^ !#-&(-\[\]-~]")


class Shell(ReplProcess):
    max_answer = 4096
    _last_status = 0
    _exits_on_error = False

    def spec(self) -> ProgramJob:
        spec = job_specs.for_command(["bash", "-c", _START])
        self.session.job_specs.complete(spec, *self.options)
        spec["env"] |= _PLAIN
        spec["terminal"] = _SIZE
        return spec

    def greeting(self) -> bytes:
        self._last_status = 0
        return _GREETING

    def reminder(self) -> bytes:
        return b"\n" + _report(self.number)

    def status(self, answer: bytes) -> int:
        answer, _, options = answer.partition(b" ")
        self._exits_on_error = b"e" in options
        self._last_status = int(answer) if answer.isdigit() and len(answer) < 4 else 1
        return self._last_status

    async def run(self, line: str, limits: RunLimits, on_output: OnOutput | None) -> Result:
        quoted = _NEEDS_ESCAPE.sub(
            lambda found: b"\\%03o" % found[0][0], job_specs.encode("line", line)
        )
        how = _SOURCE if _MAY_EDIT.search(line) else _EVAL
        save_status = b"" if _MAY_GO_ON.search(line) else _SAVE_STATUS
        async with self._request_lock:
            # Two lines, since an interrupt makes bash drop the rest of the one that it is on.
            status = self._last_status if self.job else 0
            # If its command dies of SIGINT too, bash acts on `set -e` before its own interrupt.
            strict = (self.job and self._exits_on_error) or _MAY_SET_E.search(line)
            self.command_signal = signal.SIGTERM if strict else signal.SIGINT
            can_end = self.session.connection.blueprint.ends_terminal_input
            source = b"&%d" % _TERMINAL if can_end else b"/dev/null"
            request = _REQUEST % (status, how, quoted, save_status, source)
            # Random, since a line can write to the descriptors that bash has put aside.
            number = int.from_bytes(os.urandom(7))
            result, _ = await self.ask(number, request + _report(number), limits, on_output)
        return result


def _report(number: int) -> bytes:
    return b'\\builtin printf \'\\n%d %%d %%s\\n\' "${__ringfence_end[0]:-$?}" "$-" >&%d\n' % (
        number,
        _ANSWERS,
    )
