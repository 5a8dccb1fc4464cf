"""Completes Deno's settings with the folders that only the guest knows.

They go in a file, since Deno's flags split at commas. Naming that file also keeps Deno from
looking for one in the workspace.
"""

from __future__ import annotations

import os
from typing import Any

CONFIG, PRELOAD = ".json", ".preload.mjs"  # added to the script's name
FILES = ("", CONFIG, PRELOAD)
_TOOLS = "/.ringfence/run/tools"  # as in `tools`
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-~")


def plan(
    order: dict[str, Any], script: str, workspace: str, own: dict[str, str]
) -> tuple[list[str], dict[str, str], dict[str, bytes]]:
    """The command, more variables, and files to save. `own` are the sandbox's own variables."""
    folder = os.path.dirname(script)
    home, temp = own.get("HOME", workspace), own.get("TMPDIR", "/tmp")
    writable = [temp, *[home] * order["writes_home"], *[workspace] * order["writes_workspace"]]
    tools = [own.get("RINGFENCE_TOOLS", _TOOLS)] * order["tools"]
    permissions = order["permissions"]
    _allow(permissions["read"], [workspace, home, temp, script, *tools])
    _allow(permissions["write"], [*writable, *tools])
    _allow(permissions["net"], [f"unix:{path}" for path in tools])
    # Relative imports are from the current folder, as they would be for a script that lay there.
    imports = {**order["imports"], _url(f"{folder}/"): _url(os.path.join(os.getcwd(), ""))}
    imports.update({_url(path): _url(path) for path in (script, script + PRELOAD)})
    config = {"permissions": {"default": permissions}, "imports": imports}
    files = {
        script + CONFIG: _json(config).encode(errors="replace"),
        script + PRELOAD: order["preload"].encode(),
    }
    flags = ["--config", script + CONFIG, "--permission-set", "--preload", _url(script + PRELOAD)]
    env = {"DENO_DIR": f"{folder}/deno"}
    return [*order["argv"], *flags, _url(script)], env, files


def _allow(scopes: dict[str, Any], entries: list[str]) -> None:
    if scopes["allow"] is not True:
        scopes["allow"] += entries
    # On some back ends, the sandbox's own folders lie in one that is withheld from it.
    denied = scopes.pop("deny", ())
    if kept := [top for top in denied if not any(e.startswith(f"{top}/") for e in entries)]:
        scopes["deny"] = kept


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
