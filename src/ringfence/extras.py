"""The command that adds an optional feature's packages to the environment that we run in.

The command names those packages and never ringfence, whose name on the package index is not ours.
So it needs nothing of where ringfence came from: a folder or wheel that may be gone, or a URL that
may hold a token.
"""

import os
import sys

from ringfence.platform.portable import quote_for_shell

# As in pyproject.toml, which isn't installed. A test keeps the two alike.
REQUIREMENTS = {
    "deno": ["deno>=2.9,<3"],
    "docker": ["docker>=7"],
    "e2b": ["e2b>=2.68,<3"],
    "mcp": ["mcp>=2.4,<3"],
    "ray": ["ray>=2.40"],
    "restricted": ["RestrictedPython>=8"],
    "server": [
        "opentelemetry-api>=1.25",
        "prometheus-client>=0.20",
        "python-multipart>=0.0.18",
        "starlette>=0.47",
        "uvicorn>=0.30",
    ],
    "vm": ["qemu.qmp>=0.0.3"],
    "wasm": ["componentize-py>=0.25.1,<0.26", "wasmtime>=51,<52"],
}


def install_command(extra: str) -> str:
    """A shell command that installs what `extra` needs."""
    # Double quotes, which every shell takes, Windows's too.
    return " ".join([_installer(), *(f'"{each}"' for each in REQUIREMENTS[extra])])


def upgrade_command(package: str) -> str:
    """A shell command that installs the newest `package`, also over an older one."""
    return f"{_installer(upgrade=True)} {package}"


def _installer(upgrade: bool = False) -> str:
    import shutil
    from importlib.util import find_spec

    folder, name = os.path.split(sys.prefix)
    # The environments of `pipx run` are in a cache, where `inject` doesn't look.
    if _in_prefix("pipx_metadata.json") and os.path.basename(folder) == "venvs":
        return f"pipx inject{' --force --pip-args=--upgrade' * upgrade} {quote_for_shell(name)}"
    python, install = quote_for_shell(sys.executable), "install" + " --upgrade" * upgrade
    # Without -P, the command would run a pip.py that a sandbox left in the working folder.
    pip = f"{python} -P -m pip {install}{_pip_options()}"
    if find_spec("pip"):
        return pip
    if _in_prefix("uv-receipt.toml") or shutil.which("uv"):
        return f"uv pip {install} --python {python}"
    return f"{python} -P -m ensurepip && {pip}"


def _pip_options() -> str:
    """Outside a virtual environment, the options with which pip must have installed us."""
    import site
    import sysconfig

    if sys.prefix != sys.base_prefix:
        return ""
    for_user = __file__.startswith(site.getusersitepackages() + os.sep)
    managed = os.path.exists(os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED"))
    return " --user" * for_user + " --break-system-packages" * managed


def _in_prefix(name: str) -> bool:
    return os.path.exists(os.path.join(sys.prefix, name))
