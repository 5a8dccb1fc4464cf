"""Turns a job spec into the `Launch` that the runtime takes."""

from __future__ import annotations

import errno
import os
import posixpath
from functools import partial
from typing import TYPE_CHECKING

from ringfence.backends.wasm.messages import Plan
from ringfence.backends.wasm.runtime.engine import MAX_MODULE
from ringfence.backends.wasm.runtime.terms import Launch, Preopen
from ringfence.backends.wasm.worker import commands
from ringfence.backends.wasm.worker.streams import Streams
from ringfence.backends.wasm.worker.view import View
from ringfence.guest import wire

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob

SCRIPTS = "/.ringfence/run"


class Refusal(Exception):
    """The program can't be started; the status is a shell's."""

    def __init__(self, status: int, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.status = status


def prepare(
    spec: ProgramJob, plan: Plan, view: View, streams: Streams
) -> tuple[bytes | None, Launch]:
    """The module to run, or None for Python, and all that it is given."""
    try:
        preopens = [Preopen(view.host_path(m), m.inside, m.writable) for m in plan.mounts]
        if spec.get("cwd") or all(mount.inside != plan.cwd for mount in plan.mounts):
            here = view.enter(spec.get("cwd") or ".")
            view.cwd = here.inside
            # A command gets it as a folder of its own, so it must be one that no link can move.
            if _is_command(spec) and all(each.guest != here.inside for each in preopens):
                preopens.append(Preopen(here.host, here.inside, here.writable))
    except OSError as error:
        raise Refusal(126, error.filename, error.strerror or "") from None
    env = plan.env | spec["env"]
    module, argv, source, prelude = None, spec["argv"], b"", ""
    if spec["kind"] == "python":
        argv = [f"{SCRIPTS}/{spec['name']}"]
        source, prelude = spec["source"], spec.get("prelude", "")
    elif commands.is_python(argv[0]):
        argv, text = commands.as_script(argv[1:])
        source = text.encode(errors="surrogateescape")
    else:
        module = _find(argv[0], env.get("PATH", ""), view, plan.noexec)
    has_side = bool(spec.get("side"))
    return module, Launch(
        argv=argv,
        stdout=partial(streams.write, wire.STDOUT),
        stderr=partial(streams.write, wire.STDERR),
        stdin=b"" if has_side or spec.get("no_input") else streams.read,
        env=env,
        cwd=view.cwd,
        preopens=preopens,
        source=source,
        prelude=prelude,
        tools=streams.ask_tool,
        requests=streams.read if has_side else None,
        answers=partial(streams.write, wire.SIDE) if has_side else None,
    )


def _is_command(spec: ProgramJob) -> bool:
    return spec["kind"] == "argv" and not commands.is_python(spec["argv"][0])


def _find(program: str, search: str, view: View, noexec: bool) -> bytes:
    """A bare name is looked for on the PATH, if there is one, and then in the current folder."""
    for folder in [""] if "/" in program else [*filter(None, search.split(":")), ""]:
        try:
            return view.read(posixpath.join(folder, program), MAX_MODULE, noexec=noexec)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise Refusal(126, program, f"a module has at most {MAX_MODULE >> 20}MiB") from None
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise Refusal(126, program, os.strerror(error.errno or errno.EIO)) from None
    raise Refusal(
        127,
        program,
        "command not found; wasm runs `python`, or a WASI module in the workspace or in `read`",
    )
