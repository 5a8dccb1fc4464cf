"""How a file operation is refused. `native` must give the first error, and the others any one."""

import os
from errno import EACCES, EBUSY, ENOENT, EPERM, EROFS

UNSEEN = (ENOENT, EACCES, EPERM)
HIDDEN = (EACCES, ENOENT, EPERM)
READ_ONLY = (EROFS, EACCES, EPERM)
PINNED = (EBUSY, EROFS, EACCES, EPERM)


def errors(backend, kind):
    return kind[:1] if backend == "native" else kind


def refused(result, kind):
    """Whether the program reported such an error."""
    return any(os.strerror(number) in result.stderr for number in errors(result.backend, kind))
