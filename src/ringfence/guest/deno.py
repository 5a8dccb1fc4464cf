"""Completes Deno's settings with the folders that only the guest knows. Runs in a worker.

They go in a file, since Deno's flags split at commas. Naming that file also keeps Deno from
looking for one in the workspace.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringfence.plan.spec import DenoJob

CONFIG, PRELOAD = ".json", ".preload.mjs"  # added to the script's name
FILES = ("", CONFIG, PRELOAD)
_TOOLS = "/.ringfence/run/tools"  # as in `tools`
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-~")


def command(
    spec: DenoJob, script: str, workspace: str, own: dict[str, str]
) -> tuple[list[str], dict[str, str], dict[str, bytes]]:
    """The command, more variables, and files to save. `own` are the sandbox's own variables."""
    folder = os.path.dirname(script)
    home, temp = own.get("HOME", workspace), own.get("TMPDIR", "/tmp")
    writable = [temp, *[home] * spec["writes_home"], *[workspace] * spec["writes_workspace"]]
    tools = [own.get("RINGFENCE_TOOLS", _TOOLS)] * spec["tools"]
    permissions = spec["permissions"]
    _allow(permissions["read"], [workspace, home, temp, script, *tools])
    _allow(permissions["write"], [*writable, *tools])
    if permissions["net"]["allow"] is not True:
        permissions["net"]["allow"] += [f"unix:{path}" for path in tools]
    # Relative imports are from the current folder, as they would be for a script that lay there.
    imports = {**spec["imports"], _url(f"{folder}/"): _url(os.path.join(os.getcwd(), ""))}
    imports.update({_url(path): _url(path) for path in (script, script + PRELOAD)})
    config = {"permissions": {"default": permissions}, "imports": imports}
    files = {
        script + CONFIG: _json(config).encode(errors="replace"),
        script + PRELOAD: spec["preload"].encode(),
    }
    flags = ["--config", script + CONFIG, "--permission-set", "--preload", _url(script + PRELOAD)]
    flags.append(f"--node-modules-dir={'manual' if _link_packages(folder, workspace) else 'none'}")
    env = {"DENO_DIR": f"{folder}/deno"}
    return [*spec["argv"], *flags, _url(script)], env, files


def _link_packages(folder: str, workspace: str) -> bool:
    """Deno looks for packages beside the script. With none, it may fetch them from a registry."""
    packages = f"{workspace}/node_modules"
    if not os.path.isdir(packages):
        return False
    try:  # noqa: SIM105
        os.symlink(packages, f"{folder}/node_modules")
    except OSError:
        pass  # An earlier run made it.
    return True


def _allow(scopes: dict[str, Any], more: list[str]) -> None:
    """Deno's verdicts depend on the order of nested paths, so it gets two levels at most."""
    allowed = {*scopes["allow"], *more}
    around = {folder for path in allowed for folder in _parents(path)}
    # A denied folder with something allowed inside it is left to the back end to enforce.
    denied = {path for path in scopes.pop("deny", ()) if path not in around}
    for verdict, paths in (("allow", allowed), ("deny", denied)):
        if outermost := sorted(path for path in paths if paths.isdisjoint(_parents(path))):
            scopes[verdict] = outermost


def _parents(path: str) -> list[str]:
    return [path[:end] or "/" for end, letter in enumerate(path[:-1]) if letter == "/"]


def _url(path: str) -> str:
    return "file://" + "".join(chr(b) if b in _PLAIN else f"%{b:02X}" for b in os.fsencode(path))


def _json(value: object) -> str:
    """By hand, since the standard library may be out of reach by now, as in an image."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, str):
        escaped = (f"\\u{ord(c):04x}" if c < " " or c in '"\\' else c for c in value)
        return '"' + "".join(escaped) + '"'
    return "true" if value else "false"
