"""The tools that this sandbox was granted: `from ringfence_tools import NAME`.

This file is put inside as `ringfence_tools.py`. A call goes to the host as JSON, where it is
checked and run. No token is ever in here.
"""

from __future__ import annotations

import _socket
import json
import os
import sys
from typing import Any

SOCKET = os.environ.get("RINGFENCE_TOOLS", "/.ringfence/run/tools")
_LONGEST_ADDRESS = 103  # bytes, on macOS; Linux takes 107
_MAX_REQUEST = 1 << 20  # bytes, as in `ringfence.gate`, which can't be imported here
_USAGE = "usage: ringfence-tool [NAME [JSON | KEY=VALUE...]]"


class Denied(Exception):
    """The host refused the call or its result; the message says why."""


class ToolError(Exception):
    """The tool ran, and failed."""


def _connect(connection: _socket.socket) -> None:
    if len(os.fsencode(SOCKET)) <= _LONGEST_ADDRESS:
        return connection.connect(SOCKET)
    folder, name = os.path.split(SOCKET)
    # Changing folder would disturb other threads, so it is the last resort.
    by_descriptor = sys.platform == "linux"
    fd = os.open(folder if by_descriptor else ".", os.O_RDONLY)
    try:
        if by_descriptor:
            return connection.connect(f"/proc/self/fd/{fd}/{name}")
        os.chdir(folder)
        try:
            connection.connect(name)
        finally:
            os.fchdir(fd)
    finally:
        os.close(fd)


def _exchange(data: bytes) -> bytes:
    """Python under WebAssembly has no sockets, and replaces this."""
    parts: list[bytes] = []
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        _connect(connection)
        # The host stops reading one byte past its limit. Any more would reset the connection, and
        # on gVisor or through a tunnel the refusal would then be lost.
        try:
            connection.sendall(data[: _MAX_REQUEST + 1], getattr(_socket, "MSG_NOSIGNAL", 0))
            if len(data) <= _MAX_REQUEST:
                connection.shutdown(_socket.SHUT_WR)
        except BrokenPipeError:
            pass  # The host has gone, as the read below finds.
        while not parts or not parts[-1].endswith(b"\n"):
            if not (part := connection.recv(65536)):
                raise ToolError("the host did not answer")
            parts.append(part)
    finally:
        connection.close()
    return b"".join(parts)


def _ask(request: dict[str, Any]) -> Any:
    answer = json.loads(_exchange(json.dumps(request).encode()))
    if "denied" in answer:
        raise Denied(answer["denied"])
    if "failed" in answer:
        raise ToolError(answer["failed"])
    return answer["result"]


def __dir__() -> list[str]:
    return ["Denied", "ToolError", *(tool["name"] for tool in _ask({"list": True}))]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)

    # Any name imports, so that a refusal comes from the host, with its reason, and is recorded.
    def call(*positional: object, **arguments: object) -> Any:
        return _ask({"tool": name, "arguments": arguments, "positional": positional})

    call.__name__ = call.__qualname__ = name
    described = (tool["description"] for tool in _ask({"list": True}) if tool["name"] == name)
    call.__doc__ = next(described, None)
    globals()[name] = call
    return call


def _arguments(name: str, words: list[str]) -> Any:
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        return json.loads(words[0])
    schemas = (tool["parameters"] for tool in _ask({"list": True}) if tool["name"] == name)
    properties = dict(next(schemas, ())).get("properties", {})
    arguments = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"{word!r} is not KEY=VALUE")
        try:
            schema = properties.get(key, {})
            is_text = any(each.get("type") == "string" for each in schema.get("anyOf", [schema]))
            arguments[key] = text if is_text else json.loads(text)
        except ValueError:
            arguments[key] = text
    return arguments


def _main(words: list[str]) -> int:
    try:
        if not words or words[0] in ("-h", "--help"):
            print(_USAGE)
            for tool in _ask({"list": True}):
                names = ", ".join(tool["parameters"].get("properties", ()))
                print(f"{tool['name']}({names})  {tool['description']}".rstrip())
        else:
            print(
                json.dumps(_ask({"tool": words[0], "arguments": _arguments(words[0], words[1:])}))
            )
    except (Denied, ToolError, ValueError) as error:
        print(f"ringfence-tool: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
