"""The entry point of file jobs, which run in a guest worker and see what the sandbox sees.

Records come on standard input or go to standard output. A failure is exit status 1, with the
error's number, text and path on standard error, separated by NULs.
"""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest.files import inbound, outbound, watching
from ringfence.safefs import folders

if TYPE_CHECKING:
    from collections.abc import Callable

    from ringfence.plan.spec import FilesJob

OPERATIONS: dict[str, Callable[..., object]] = {
    "read": outbound.read,
    "list": outbound.list_names,
    "stat": outbound.describe,
    "details": outbound.send_details,
    "collect": outbound.collect,
    "send": lambda *arguments: outbound.Sender(*arguments).run(),
    "send changes": lambda *arguments: outbound.ChangeSender(*arguments).run(),
    "put": inbound.put,
    "store": inbound.store,
    "mkdir": lambda path: os.makedirs(path, exist_ok=True),
    "rename": inbound.rename,
    "carry": inbound.carry,
    "remove": inbound.remove,
    "mirror": lambda *arguments: inbound.Mirror(*arguments).run(),
}
# `wasm` runs `OPERATIONS` on the host, with a confined `os`. A watch's ctypes calls would bypass
# it.
_INSIDE_ONLY = {"watch": lambda *arguments: watching.Watch(*arguments).run()}


def perform(spec: FilesJob, workspace: int, cwd: str) -> NoReturn:
    try:
        if spec.get("seed"):
            os.fchdir(workspace)
        else:
            os.chdir(cwd)
        os.close(workspace)
        folders.spared.update(spec.get("spared", ()))
        (OPERATIONS | _INSIDE_ONLY)[spec["operation"]](*spec["arguments"])
    except OSError as error:
        os.write(2, complaint(error))
        os._exit(1)
    except BaseException as error:
        os.write(2, os.fsencode(repr(error)))
        os._exit(2)
    os._exit(0)


def complaint(error: OSError) -> bytes:
    # Where a call has two paths, the second is the one that was to be made.
    name = error.filename2 or error.filename
    name = os.fsencode(name) if isinstance(name, (str, bytes)) else b""
    return b"%d\0%s\0%s" % (error.errno or errno.EIO, os.fsencode(error.strerror or ""), name)
