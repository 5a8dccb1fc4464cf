"""Why this host refuses namespaces, as far as its settings tell, and what to do about it."""

import os
import re
import sys
import zlib

_KINDS = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")


def namespace_limits() -> dict[str, int]:
    names = (f"user.max_{kind}_namespaces" for kind in _KINDS)
    return {name: int(value) for name in names if (value := _sysctl(name))}


def namespace_fix(*, in_full: bool = False) -> str:
    """One sentence; `in_full`, it may be followed by lines to paste into a shell."""
    off = [f"{name}=15000" for name, limit in namespace_limits().items() if not limit]
    if _sysctl("kernel.unprivileged_userns_clone") == "0":
        off.append("kernel.unprivileged_userns_clone=1")
    if off:
        return f"namespaces are switched off: run `sudo sysctl {' '.join(off)}`"
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        return (
            "containers refuse namespaces, which the landlock back end doesn't need; to allow them "
            "at the cost of a weaker container, start it with a --user other than root and "
            "--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined"
        )
    if _sysctl(_APPARMOR) != "1":
        return (
            "the host must allow user namespaces and mounts in them; look for a seccomp filter, "
            "such as a systemd unit's RestrictNamespaces= or SystemCallFilter="
        )
    if not in_full:
        return "AppArmor restricts user namespaces: `ringfence doctor` prints a profile to load"
    return (
        "AppArmor restricts user namespaces. This profile allows them to all that this Python runs "
        "(a venv made with --copies has a Python of its own):\n" + apparmor_commands(sys.executable)
    )


def apparmor_commands(program: str) -> str:
    """Shell commands that write and load a profile, which lets `program` use namespaces."""
    # A profile attaches to the file that is executed, and a venv's Python is a link to it.
    path = os.fsencode(os.path.realpath(program))
    name = f"ringfence-{zlib.crc32(path):08x}"
    # The attachment is a pattern, so all but plain characters are given by number.
    pattern = re.sub(rb"[^\w/.+-]", lambda found: b"\\x%02x" % found[0][0], path).decode()
    file = f"/etc/apparmor.d/{name}"
    return f"""\
sudo tee {file} >/dev/null <<'END'
abi <abi/4.0>,
include <tunables/global>
profile {name} "{pattern}" flags=(unconfined) {{
  userns,
}}
END
sudo apparmor_parser -r {file}"""


def _sysctl(name: str) -> str:
    try:
        with open(f"/proc/sys/{name.replace('.', '/')}") as file:
            return file.read().strip()
    except OSError:
        return ""
