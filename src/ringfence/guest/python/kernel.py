"""The Python REPL behind `run_cell`. It runs as a job, and answers requests on the side channel.

The host sends this file's text, so it imports nothing of ringfence's.
"""

# ruff: noqa: E402

from __future__ import annotations

import os
import sys

# The workspace may hold a module with the name of one of these.
_folders, sys.path[:] = sys.path[:], [path for path in sys.path if path != os.getcwd()]

import ast
import binascii
import builtins
import contextlib
import importlib.machinery
import io
import json
import linecache
import marshal
import signal
import site
import traceback
import types
from importlib import import_module  # as it is before any import guard
from typing import Any, NoReturn

sys.path[:] = _folders

REQUESTS, ANSWERS = 10, 11  # as in `wire`
PRELUDE = ""  # The host fills this in,
EXTRACTS = ""  # and this, with the text of `extracts`, if it wants the data behind displays.
CO_COROUTINE = 0x80
CLEAN_UP_TIME = 0.6  # seconds; twice this is less than the host waits after an interrupt
FORMATS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
    "json": "application/json",
    "javascript": "application/javascript",
}


class Kernel:
    def __init__(self) -> None:
        self.main = types.ModuleType("__main__")
        vars(self.main)["__builtins__"] = builtins
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: Any = None
        self.cut = self.dropped = False
        self.displays: list[dict[str, Any]] = []
        self.room = self.most = 0
        self.extracts: dict[str, Any] = {}

    def serve(self) -> None:
        for fd in (REQUESTS, ANSWERS):
            os.set_inheritable(fd, False)
        self.outer, sys.modules["__main__"] = sys.modules["__main__"], self.main
        sys.argv = [""]
        sys.path[:] = ["", *(path for path in sys.path if path != os.getcwd())]
        sys.meta_path.insert(0, PyplotHook(self))
        if "matplotlib.pyplot" in sys.modules:
            self.adopt_pyplot(sys.modules["matplotlib.pyplot"])
        vars(builtins)["display"] = self.display
        exec(PRELUDE, {"__name__": "ringfence_prelude"})
        pid = os.getpid()
        with open(REQUESTS, "rb") as requests, open(ANSWERS, "wb") as answers:
            while header := requests.read(4):
                request = marshal.loads(requests.read(int.from_bytes(header, "little")))
                number, source, self.most, self.room, env = request
                before = {name: os.environ.get(name) for name in env}
                set_variables(env)
                answer = self.answer(number, source)
                set_variables(before)
                if os.getpid() != pid:  # A fork made in the cell ends with it.
                    os._exit(int(answer[:1]))
                answers.write(b"%d %s\n" % (number, answer))
                answers.flush()

    def answer(self, number: int, source: bytes) -> bytes:
        self.displays, self.cut, self.dropped = [], False, False
        value = error = None
        self.find_new_packages()
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                value = self.present(self.execute(f"<cell {number}>", source))
                self.show_figures()
            finally:
                signal.signal(signal.SIGINT, ignore)
        except SystemExit as request:
            if has_threads():
                exit_now(request.code)
            raise
        except BaseException as raised:
            signal.signal(signal.SIGINT, ignore)
            error = self.describe(raised)
            with contextlib.suppress(Exception):
                self.show_figures()
        flush()
        if not (value or error or self.displays or self.dropped):
            return b"0 "
        answer = {"value": value, "error": error, "displays": self.displays}
        text = json.dumps({**answer, "cut": self.cut, "dropped": self.dropped})
        return b"%d %s" % (error is not None, text.encode())

    def find_new_packages(self) -> None:
        if (
            site.ENABLE_USER_SITE
            and site.USER_SITE not in sys.path
            and os.path.isdir(site.USER_SITE or "")
        ):
            first = next(
                (n for n, path in enumerate(sys.path) if path.endswith("-packages")), len(sys.path)
            )
            sys.path.insert(first, site.USER_SITE or "")
        # What the last call wrote may be in a folder whose time stamp hasn't moved yet.
        importlib.invalidate_caches()

    def execute(self, name: str, source: bytes) -> object:
        text = source.decode(errors="surrogatepass")
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        tree = compile(text, name, "exec", self.flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        body = compile(tree, name, "exec", self.flags, dont_inherit=True)
        if future := sys.modules.get("__future__"):
            self.flags |= body.co_flags & future.annotations.compiler_flag
        tail = last and compile(
            ast.Expression(last.value), name, "eval", self.flags, dont_inherit=True
        )
        self.evaluate(body)
        value = self.evaluate(tail) if tail else None
        return None if last and is_silenced(source, last) else value

    def evaluate(self, code: types.CodeType) -> object:
        value = eval(code, vars(self.main))
        if not code.co_flags & CO_COROUTINE:
            return value
        asyncio = import_module("asyncio")

        # One loop for all cells, so that their tasks and connections last. It runs only while a
        # cell awaits, which leaves `asyncio.run` usable in the others.
        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            # Its clean-up belongs to this cell. One that drags on is itself cancelled.
            for _ in range(2):
                if task.cancel():
                    with contextlib.suppress(KeyboardInterrupt):
                        self.loop.run_until_complete(asyncio.wait([task], timeout=CLEAN_UP_TIME))
            if task.done():
                task.cancelled() or task.exception()

    def present(self, value: object) -> str | None:
        if value is None:
            return None
        vars(builtins)["_"] = value
        text = self.shorten(repr(value))
        if bundle := self.formats(value):
            self.add({"text/plain": text, **bundle})
        return text

    def display(self, *things: object) -> None:
        """Add each thing to the cell's `displays`."""
        for thing in things:
            self.add({"text/plain": self.shorten(repr(thing)), **self.formats(thing)})

    def formats(self, thing: object) -> dict[str, Any]:
        bundle = formats(thing)
        if bundle and EXTRACTS:
            if not self.extracts:  # Only now, since most sandboxes never show anything.
                exec(compile(EXTRACTS, "<frozen extracts>", "exec"), self.extracts)
            with contextlib.suppress(Exception):
                for mime, data in self.extracts["extract"](thing).items():
                    bundle[mime] = encode(mime, data)
        return bundle

    def add(self, bundle: dict[str, Any]) -> None:
        size = len(json.dumps(bundle))
        if size > self.room:
            self.dropped = True
        elif bundle not in self.displays[-1:] or "image/png" not in bundle:
            self.room -= size
            self.displays.append(bundle)

    def adopt_pyplot(self, pyplot: Any) -> None:
        def show(*_: object, **__: object) -> None:
            self.show_figures()

        pyplot.show = show

    def show_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if hasattr(pyplot, "get_fignums") else ():  # type: ignore[union-attr]
            assert pyplot
            figure = pyplot.figure(number)
            pyplot.close(figure)
            self.display(figure)

    def describe(self, error: BaseException) -> list[str]:
        """Its name, its message, and a traceback that starts in the user's code."""
        frames = error.__traceback__
        while frames and not is_from_a_cell(frames.tb_frame.f_code):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        try:
            message = str(error)
        except Exception:
            message = "<exception str() failed>"
        return [type(error).__name__, self.shorten(message), self.shorten(text)]

    def shorten(self, text: str) -> str:
        if len(text) <= self.most:
            return text
        self.cut = True
        half = (self.most - 1) // 2
        return f"{text[:half]}…{text[len(text) - half :]}"


class PyplotHook:
    """Makes `pyplot.show` show into the cell, without a variable that children would inherit."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        spec: Any = name == "matplotlib.pyplot" and importlib.machinery.PathFinder.find_spec(
            name, path
        )
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_adopt(module: types.ModuleType) -> None:
            load(module)
            self.kernel.adopt_pyplot(module)

        spec.loader.exec_module = load_and_adopt
        return spec


def is_from_a_cell(code: types.CodeType) -> bool:
    """A restricted cell comes inside a line of the host's, which doesn't count."""
    return code.co_filename.startswith("<cell ") and "__restricted__" not in code.co_names


def ignore(*_: object) -> None:
    """Unlike SIG_IGN, this isn't inherited by a program that a thread starts."""


def set_variables(env: dict[str, str | None]) -> None:
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def has_threads() -> bool:
    """Whether Python would wait for a thread before it exits."""
    threading = sys.modules.get("threading")
    return sum(not thread.daemon for thread in (threading.enumerate() if threading else ())) > 1


def exit_now(code: object) -> NoReturn:
    if code is not None and not isinstance(code, int):
        with contextlib.suppress(Exception):
            print(code, file=sys.stderr)
    flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def is_silenced(source: bytes, last: ast.stmt) -> bool:
    """Whether a semicolon follows the statement."""
    rest = b"".join(source.splitlines()[(last.end_lineno or 1) - 1 :])[last.end_col_offset :]
    return rest.lstrip(b" \t\f\\").startswith(b";")


def formats(thing: Any) -> dict[str, Any]:
    """What `thing` can be shown as, by MIME type, with bytes as base64."""
    found: dict[str, Any] = {}
    kind = type(thing)
    if hasattr(kind, "savefig") and hasattr(thing, "canvas"):
        picture = io.BytesIO()
        thing.savefig(picture, format="png", bbox_inches="tight")
        found["image/png"] = picture.getvalue()
    if hasattr(kind, "_repr_mimebundle_"):
        with contextlib.suppress(Exception):
            found.update(without_metadata(thing._repr_mimebundle_(include=None, exclude=None)))
    for name, mime in FORMATS.items():
        if mime not in found and hasattr(kind, f"_repr_{name}_"):
            with contextlib.suppress(Exception):
                found[mime] = without_metadata(getattr(thing, f"_repr_{name}_")())
    bundle = {}
    for mime, data in found.items():
        with contextlib.suppress(Exception):
            if data is not None:
                bundle[mime] = encode(mime, data)
    return bundle


def without_metadata(shown: Any) -> Any:
    return shown[0] if isinstance(shown, tuple) else shown


def encode(mime: str, data: Any) -> Any:
    if mime in ("image/png", "image/jpeg", "image/gif", "application/pdf"):
        raw = binascii.a2b_base64(data) if isinstance(data, str) else data
        return binascii.b2a_base64(raw, newline=False).decode()
    if mime.endswith("json"):
        return json.loads(json.dumps(data, allow_nan=False))
    return data.decode() if isinstance(data, bytes) else "" + data


if __name__ == "__main__":
    signal.signal(signal.SIGINT, ignore)
    __name__ = "ringfence_kernel"  # The cells are __main__ from here on.
    Kernel().serve()
