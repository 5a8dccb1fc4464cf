"""Changes a layout of the host's programs into one for a container image.

On the caller's machine the guest runs on the caller's Python, which is mounted in the image. The
image's own Python could skip the guest's checks and its seccomp filter.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig

from ringfence.backends.docker.roots import Root
from ringfence.errors import PolicyError, Unavailable
from ringfence.linux.mounts import Mount
from ringfence.paths import within
from ringfence.plan import layout, system
from ringfence.plan.access import Access
from ringfence.plan.system import runner
from ringfence.policy import Policy

OURS = "/.ringfence"
PROGRAMS = f"{OURS}/bin"
_HOST = f"{OURS}/host"
_PRELOADS = "/etc/ld.so.preload"
_ACCOUNTS = ("/etc/passwd", "/etc/group", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_OWN_KINDS = ("scratch", "device", "devpts", "proc")


def interpreter(root: Root, policy: Policy) -> system.Interpreter:
    """The Python that jobs get: the image's, or else the caller's."""
    for name in ("python", "preload"):
        if getattr(policy, name):
            raise Unavailable(f"{name}: an engine can't apply it in an image; remove {name}")
    return system.Interpreter(root.python or f"{PROGRAMS}/python", [], [], None)


def environment(root: Root, ours: dict[str, str]) -> dict[str, str]:
    """The image's variables win over our defaults, but not over the paths that we provide."""
    env = ours | {"SHELL": root.shell} | dict(root.env)
    env |= {name: ours[name] for name in ("HOME", "TMPDIR")}
    env |= {name: value for name, value in ours.items() if value.startswith(f"{OURS}/")}
    env["PATH"] = f"{root.env.get('PATH') or ':'.join(system.PATH)}:{PROGRAMS}"
    if search := [each["PYTHONPATH"] for each in (ours, root.env) if "PYTHONPATH" in each]:
        env["PYTHONPATH"] = ":".join(search)
    return env


def adapt(planned: layout.Layout, root: Root, policy: Policy, access: Access) -> layout.Layout:
    kept = (OURS, *_ACCOUNTS, *(grant.path for grant in access.grants))
    mounts = {
        step.target: step
        for step in planned.mounts
        if step.kind in _OWN_KINDS or any(within(step.target, top) for top in kept)
    }
    lent, paths = lend_python()
    python = (root.python,) if root.python else lent
    script = runner(*python)
    texts = {_PRELOADS: "", f"{PROGRAMS}/python": script, f"{PROGRAMS}/python3": script}
    mounts |= {path: Mount("cover", path, text, folder=False) for path, text in texts.items()}
    mounts |= {_HOST + p: Mount("bind", _HOST + p, p, folder=os.path.isdir(p)) for p in paths}
    cwd, rules, seed = planned.cwd, planned.rules, planned.seed
    for path in root.volumes:
        if any(within(path, top) and path.rstrip("/") != top for top, _ in access.grants):
            raise PolicyError(f"image: its volume {path} lies in a path that you open; open less")
    is_granted = any(within(root.workdir, grant.path) for grant in access.grants)
    if root.workdir and not access.workspace and not is_granted:
        cwd = root.workdir
        if root.contents is not None and not policy.read_only and cwd not in mounts:
            mounts[cwd] = mounts.pop(planned.cwd)._replace(target=cwd)
            rules = tuple((cwd if path == planned.cwd else path, may) for path, may in rules)
        else:
            seed = ""
    env = tuple(environment(root, dict(planned.env)).items())
    return planned._replace(
        mounts=tuple(mounts.values()), rules=rules, cwd=cwd, seed=seed, env=env, python=python
    )


@functools.cache
def lend_python() -> tuple[tuple[str, ...], list[str]]:
    """How to run the caller's Python under another root, and the host's paths that it needs."""
    with open("/proc/self/maps") as file:
        mapped = sorted({line.split(None, 5)[-1].strip() for line in file})
    # A library that has been upgraded since the caller started is listed as deleted.
    files = [path.removesuffix(" (deleted)") for path in mapped if path.startswith("/")]

    def named(*starts: str) -> list[str]:
        return [path for path in files if os.path.basename(path).startswith(starts)]

    if not (loaders := named("ld-")):
        raise Unavailable("image: this Python can't be mounted in one; use the native back end")
    program = os.path.realpath(sys.executable)
    libraries = [os.path.dirname(path) for path in (*named("libc.", "libpython"), loaders[0])]
    if not any(within(prefix := os.path.realpath(sys.base_prefix), top) for top in system.PROGRAMS):
        libraries.insert(0, f"{prefix}/lib")
    modules = os.path.realpath(sysconfig.get_path("stdlib", vars={"installed_base": prefix}))
    if not within(program, prefix):  # a virtual environment's copy
        program = os.path.realpath(getattr(sys, "_base_executable", program))
    paths = {*libraries, modules, program}
    outermost = [p for p in sorted(paths) if not any(within(p, top) for top in paths - {p})]
    search = ":".join(_HOST + path for path in dict.fromkeys(libraries))
    return (_HOST + loaders[0], "--library-path", search, _HOST + program), outermost
