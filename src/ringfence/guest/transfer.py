"""File operations, done in a worker so that they see exactly what the sandbox sees.

Records come on standard input or go to standard output. A failure is exit status 1, with the
error's number, text and path on standard error, parted by NULs.
"""

from __future__ import annotations

import errno
import os
from typing import Any, NoReturn

from ringfence.guest import folders, inbound, outbound

OPERATIONS: dict[str, Any] = {
    "read": outbound.read,
    "list": outbound.list_names,
    "stat": outbound.describe,
    "collect": outbound.collect,
    "send": lambda *arguments: outbound.Sender(*arguments).run(),
    "put": inbound.put,
    "mkdir": lambda path: os.makedirs(path, exist_ok=True),
    "rename": inbound.rename,
    "carry": inbound.carry,
    "remove": inbound.remove,
    "mirror": lambda *arguments: inbound.Mirror(*arguments).run(),
}


def perform(order: dict[str, Any], workspace: int, cwd: str) -> NoReturn:
    try:
        if order.get("seed"):
            os.fchdir(workspace)
        else:
            os.chdir(cwd)
        os.close(workspace)
        folders.spared.update(order.get("spared", ()))
        OPERATIONS[order["operation"]](*order["arguments"])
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
