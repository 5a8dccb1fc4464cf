"""`plan.access` for Windows, where a path has many spellings.

Each path is resolved to its final form, with slashes, so that equal text means the same file.
"""

import os

from ringfence import state
from ringfence.credential_names import IN_HOME
from ringfence.errors import PolicyError
from ringfence.paths import within
from ringfence.plan import protected
from ringfence.plan.access import Access, Grant, named_grants
from ringfence.platform import portable
from ringfence.policy import Policy, source_file

_CREDENTIALS = (
    *IN_HOME,
    "_netrc",
    "AppData/Roaming/GitHub CLI",
    *(f"AppData/Roaming/{name}" for name in ("gcloud", "gnupg", "Mozilla", "postgresql", "rclone")),
    *(f"AppData/Roaming/Microsoft/{name}" for name in ("Credentials", "Crypto", "Protect")),
    "AppData/Roaming/Microsoft/Windows/PowerShell",
    *(f"AppData/Local/Microsoft/{name}" for name in ("Credentials", "Edge", "Vault")),
    *(f"AppData/Local/{name}" for name in ("BraveSoftware", "Chromium", "Google/Chrome")),
)
_EXECUTED = (
    "AppData/Roaming/Microsoft/Windows/Start Menu/Programs/Startup",
    "Documents/PowerShell",
    "Documents/WindowsPowerShell",
)


def final(path: str) -> str:
    """The path with no link, junction or short name in it, in the case that the disk has."""
    return portable.slashed(os.path.realpath(path))


def resolve_access(policy: Policy) -> Access:
    if policy.hide:
        portable.refuse_on_windows("hide", "open only the folders that may be seen")
    wanted = named_grants(policy)
    changeable = [final(path) for _, path, mode in wanted if mode != "read"]
    modes = {_checked(field, path, changeable): mode for field, path, mode in wanted}
    home = final(os.path.expanduser("~"))
    secret = [f"{home}/{name}" for name in _CREDENTIALS] if modes else []
    if modes:
        state.state_folder("scratch")  # It has to exist to be withheld.
        secret.append(state.state_root())
    places = {f"{home}/{name}" for name in _EXECUTED} | {source_file(policy) or home}
    places.update(path for top in (*changeable, home) for path in protected.places(top))

    def mode_around(path: str) -> str:
        around = [top for top in modes if within(path, top)]
        return modes[max(around, key=len)] if around and path not in modes else "read"

    found = sorted(set(map(final, places - {home}))) if changeable and not policy.read_only else []
    return Access(
        workspace=policy.workspace and final(policy.workspace),
        grants=[Grant(path, mode) for path, mode in modes.items()],
        links={},
        hidden=[],
        withheld=[path for path in map(final, filter(os.path.exists, secret)) if path not in modes],
        protected=[p for p in found if mode_around(p) != "read" and os.path.exists(p)],
        watched=[path for path in found if mode_around(path) == "write"],
    )


def _checked(field: str, path: str, changeable: list[str]) -> str:
    if not os.path.exists(real := final(path)):
        raise PolicyError(f"{field}: {path!r} does not exist; create it, or remove it from {field}")
    # A share may be another name for a local folder, which no comparison would show.
    drive, rest = os.path.splitdrive(real)
    if drive.startswith("/") or rest == "/" or ":" in rest:
        portable.refuse_on_windows(
            f"{field}: {path!r} is a whole drive, a share or a device", "name a folder on a drive"
        )
    link = os.path.abspath(path)
    while (above := os.path.dirname(link)) != link:
        # An earlier sandbox, or the author of a cloned repository, could have aimed it anywhere.
        if portable.is_link(os.lstat(link)) and any(
            within(final(above), folder) and not within(real, folder) for folder in changeable
        ):
            raise PolicyError(
                f"{field}: {link!r} is a link, in a folder that sandboxes can change, that leads "
                f"out of it; if you mean to open {real!r}, name that"
            )
        link = above
    return real
