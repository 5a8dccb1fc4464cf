"""Changes a layout of the host's programs into one for an image on this machine."""

from __future__ import annotations

import os
import shlex
import sys
import sysconfig

from ringfence.backends import system
from ringfence.backends.access import Access, within
from ringfence.backends.engine.roots import Root
from ringfence.backends.native import layout
from ringfence.backends.wrapped.blueprint import Runtime
from ringfence.errors import Unavailable
from ringfence.linux.mounts import Mount
from ringfence.policy import Policy

_OURS = "/.ringfence"
_PROGRAMS = f"{_OURS}/bin"
_HOST = f"{_OURS}/host"
_LENT_PYTHON = f"{_OURS}/host-python"
_ACCOUNTS = ("/etc/passwd", "/etc/group", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


def runtime(root: Root, policy: Policy) -> Runtime:
    if policy.python:
        raise Unavailable("python: with `image`, the image's own is used; remove python")
    found = Runtime(system.Interpreter(root.python or _LENT_PYTHON, [], [], None))
    found.python_paths, found.python_links = [], {}
    return found


def command(python: str) -> list[str]:
    """What starts the guest's interpreter."""
    return [python] if python != _LENT_PYTHON else _lend_python()[0]


def variables(root: Root) -> dict[str, str]:
    """The image's own, for the start of the guest's interpreter."""
    if root.python:
        return {name: value for name, value in root.env.items() if name != "HOME"}
    return {name: "" for name in root.env if name.startswith(("PYTHON", "LD_"))}


def environment(root: Root, ours: dict[str, str]) -> dict[str, str]:
    """The image's variables win over our defaults, but not over the places that we provide."""
    env = ours | {"SHELL": root.shell} | dict(root.env)
    env |= {name: ours[name] for name in ("HOME", "TMPDIR", "USER", "LOGNAME")}
    env |= {name: value for name, value in ours.items() if value.startswith(f"{_OURS}/")}
    env["PATH"] = f"{root.env.get('PATH') or ':'.join(system.PATH)}:{_PROGRAMS}"
    if search := [each["PYTHONPATH"] for each in (ours, root.env) if "PYTHONPATH" in each]:
        env["PYTHONPATH"] = ":".join(search)
    return env


def adapt(planned: layout.Layout, root: Root, policy: Policy, access: Access) -> layout.Layout:
    def stays(step: Mount) -> bool:
        if step.kind in ("scratch", "device", "devpts", "proc") or step.target in _ACCOUNTS:
            return True
        return any(within(step.target, top) for top in (_OURS, *(g.path for g in access.grants)))

    mounts = {step.target: step for step in planned.mounts if stays(step)}
    python = root.python or _LENT_PYTHON
    for name in ("python", "python3"):
        mounts[f"{_PROGRAMS}/{name}"] = Mount("link", f"{_PROGRAMS}/{name}", python)
    if not root.python:
        argv, paths = _lend_python()
        script = f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'
        mounts[python] = Mount("text", python, script, folder=False)
        for path in paths:
            mounts[_HOST + path] = Mount("bind", _HOST + path, path, folder=os.path.isdir(path))
    cwd, rules = planned.cwd, planned.rules
    if root.workdir and not access.workspace:
        cwd = root.workdir
        if root.contents is not None and not policy.read_only and cwd not in mounts:
            mounts[cwd] = mounts.pop(planned.cwd)._replace(target=cwd)
            rules = tuple((cwd if path == planned.cwd else path, may) for path, may in rules)
        else:
            planned = planned._replace(seed="")
    return planned._replace(
        mounts=tuple(mounts.values()),
        rules=rules,
        cwd=cwd,
        env=tuple(environment(root, dict(planned.env)).items()),
    )


def _lend_python() -> tuple[list[str], list[str]]:
    """How to run the caller's Python under another root, and the host's paths that it needs."""
    with open("/proc/self/maps") as file:
        mapped = {line.split(None, 5)[-1].strip() for line in file}
    names = {os.path.basename(path): path for path in sorted(mapped) if path.startswith("/")}
    loader = next((path for name, path in names.items() if name.startswith("ld-")), "")
    if not loader:
        raise Unavailable(
            "image: it has no Python 3.9 or later, and this one can't be mounted in it; "
            "use an image that has python3 on its PATH"
        )
    program = os.path.realpath("/proc/self/exe")
    needed = [path for name, path in names.items() if name.startswith(("libc.", "libpython"))]
    libraries = list(dict.fromkeys(map(os.path.dirname, (*needed, loader))))
    modules = sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix})
    paths = sorted({*libraries, os.path.realpath(modules), program})
    paths = [path for path in paths if not any(within(path, top) for top in set(paths) - {path})]
    search = ":".join(_HOST + path for path in libraries)
    return [_HOST + loader, "--library-path", search, _HOST + program], paths
