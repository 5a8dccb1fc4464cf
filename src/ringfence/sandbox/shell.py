"""The persistent shell: an interactive bash that reads our requests, and not its terminal."""

import os
import re

from ringfence.errors import PolicyError
from ringfence.guest.wire import SIDE_IN, SIDE_OUT
from ringfence.policy import RunLimits
from ringfence.policy.wording import quote
from ringfence.result import Result
from ringfence.sandbox import orders
from ringfence.sandbox.orders import Order
from ringfence.sandbox.resident import Resident
from ringfence.sandbox.session import OnOutput

_SIZE = (50, 200)
_PLAIN = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat"}
# Out of the way of the numbers that scripts pick, and of those that bash hands out.
_TERMINAL, _ANSWERS = 14, 15
_START = f"PS1= exec bash --noprofile --norc --noediting -i +H <&{SIDE_IN} {SIDE_IN}<&-"
# Outside a request, prompts and notices go nowhere. A pager whose output is a pipe doesn't wait.
_GREETING = f"""\
exec {_TERMINAL}>&1 {_ANSWERS}>&{SIDE_OUT} {SIDE_OUT}>&- >/dev/null 2>&1
set +o history; unset HISTFILE MAILCHECK
__ringfence_status() {{ return "$1"; }}
less() {{ command less "$@" | cat; }}; more() {{ command more "$@" | cat; }}
""".encode()
_NEEDS_ESCAPE = re.compile(rb"[^ !#-&(-\[\]-~]")


class Shell(Resident):
    max_answer = 4096
    _last_status = 0

    def order(self) -> Order:
        order = self.session.complete(orders.for_command(["bash", "-c", _START]))
        return order | {"env": order["env"] | _PLAIN, "terminal": _SIZE}

    def greeting(self) -> bytes:
        self._last_status = 0
        return _GREETING

    def reminder(self) -> bytes:
        return b"\n" + _report(self.number)

    def status(self, answer: bytes) -> int:
        self._last_status = int(answer) if answer.isdigit() and len(answer) < 4 else 1
        return self._last_status

    async def run(self, line: str, limits: RunLimits, on_output: OnOutput | None) -> Result:
        if not isinstance(line, str):
            raise PolicyError(f"line: {quote(line)} is not text; give the shell a string")
        quoted = _NEEDS_ESCAPE.sub(
            lambda found: b"\\%03o" % found[0][0], orders.encode("line", line)
        )
        async with self._turns:
            # Two lines, since an interrupt makes bash drop the rest of the one that it is on.
            status = self._last_status if self.job else 0
            request = (
                b"__ringfence_status %d && :; \\builtin eval -- $'%s' <&%d >&%d 2>&1 %d>&- %d>&-\n"
                % (status, quoted, _TERMINAL, _TERMINAL, _TERMINAL, _ANSWERS)
            )
            # Random, since a line can write to the descriptors that bash has put aside.
            number = int.from_bytes(os.urandom(7))
            result, _ = await self.ask(number, request + _report(number), limits, on_output)
        return result


def _report(number: int) -> bytes:
    return b"\\builtin printf '\\n%d %%d\\n' \"$?\" >&%d\n" % (number, _ANSWERS)
