"""Where ringfence keeps things on the host. No sandbox can see into these folders."""

import os
import stat

from ringfence.errors import SandboxError, Unavailable
from ringfence.platform import HAS_FILE_OWNERS, portable

_LEAST_FREE = 64 << 10  # bytes on the state folder's disk, for a manifest and a small file


def state_root() -> str:
    """The user's state folder for ringfence, which may not exist yet."""
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.normpath(os.path.expanduser(portable.STATE_HOME))
    return os.path.join(base, "ringfence")


def fallback_root() -> str:
    """The state folder of a user whose home can't be written, such as a service account."""
    return f"/var/tmp/ringfence-{portable.user_id()}"


def state_folder(name: str) -> str:
    """Make and return a folder for one kind of state, private to this user."""
    problem = ""
    # Only its owner tells whether a folder in a shared place is ours.
    for root in [state_root(), fallback_root()] if HAS_FILE_OWNERS else [state_root()]:
        try:
            os.makedirs(root, 0o700, exist_ok=True)
            found = os.lstat(root) if root == fallback_root() else os.stat(root)
            if found.st_uid != portable.user_id() or not stat.S_ISDIR(found.st_mode):
                raise PermissionError(f"{root} is not a folder of this user's")
            folder = os.path.join(os.path.realpath(root), name)
            os.makedirs(folder, 0o700, exist_ok=True)
        except OSError as error:
            problem = problem or str(error)
        else:
            return folder
    raise Unavailable(f"no folder to keep state in ({problem}); set XDG_STATE_HOME to one")


def require_free_space() -> None:
    """Raise `SandboxError` if the state folder's disk could take no pending changes at all."""
    found = os.statvfs(state_folder("changes"))
    blocks = found.f_bfree if os.geteuid() == 0 else found.f_bavail
    if found.f_blocks and blocks * found.f_frsize < _LEAST_FREE:
        raise SandboxError(
            f"the state folder {state_root()} has no room for a run's changes, so nothing "
            "was run; make some, or set XDG_STATE_HOME to another folder"
        )
