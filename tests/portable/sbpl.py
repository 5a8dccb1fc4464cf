"""Reads a Seatbelt profile and answers for it, as public accounts say that the kernel does."""

import re

# `(deny default)` doesn't reach these.
OPEN_BY_DEFAULT = ("file-link", "file-clone", "file-map-executable", "process-info", "system-fcntl")
_TOKEN = re.compile(r'\s+|;[^\n]*|([()]|#?"[^"\\\n]*"|[\w*-]+)')


def parse(text):
    stack, at = [[]], 0
    while at < len(text):
        match = _TOKEN.match(text, at)
        assert match, f"bad syntax at {text[at : at + 20]!r}"
        at, token = match.end(), match[1]
        if token == "(":
            stack.append([])
        elif token == ")":
            done = stack.pop()
            stack[-1].append(done)
        elif token:
            stack[-1].append(token)
    (forms,) = stack
    return forms


class Kernel:
    """The last rule that matches wins. With `specific_first`, only among the most specific."""

    def __init__(self, profile, specific_first=False):
        version, default, *forms = parse(profile.text)
        assert (version, default) == (["version", "1"], ["deny", "default"])
        self._parameters, self._specific_first = profile.parameters, specific_first
        self._rules = []
        for action, *rest in forms:
            assert action in ("allow", "deny")
            filters = [each for each in rest if isinstance(each, list) and each[0] != "with"]
            self._rules += [(name, action, filters) for name in rest if isinstance(name, str)]

    def allows(self, operation, target="", /, **facts):
        matching = [
            (name == operation and self._specific_first, index, action)
            for index, (name, action, filters) in enumerate(self._rules)
            if name == operation or (name.endswith("*") and operation.startswith(name[:-1]))
            if not filters or any(self._holds(each, target, facts) for each in filters)
        ]
        return max(matching)[2] == "allow" if matching else operation.startswith(OPEN_BY_DEFAULT)

    def _holds(self, form, target, facts):
        kind, *rest = form
        if kind == "require-all":
            return all(self._holds(each, target, facts) for each in rest)
        if kind in ("local", "remote") and rest[0] == "unix-socket":
            return self._holds(rest[1], target, facts)
        if kind in ("local", "remote"):
            wanted = (rest[0] == "ip" and "protocol" in facts) or facts.get("protocol") == rest[0]
            return wanted and self._text(rest[1]) in ("*:*", target)
        if kind in ("target", "vnode-type", "extension", "fcntl-command") or "socket-" in kind:
            return facts.get(kind.replace("-", "_")) in [each.strip('"') for each in rest]
        text = self._text(*rest)
        if kind == "subpath":
            return f"{target}/".startswith(f"{text}/")
        if kind == "regex":
            return bool(re.search(text, target))
        if kind == "xpc-service-name-prefix":
            return facts.get("xpc", False)
        if kind in ("sysctl-name-prefix", "ipc-posix-name-prefix"):
            return target.startswith(text)
        assert kind in ("literal", "path-literal", "global-name", "sysctl-name"), kind
        return target == text

    def _text(self, value):
        if isinstance(value, list):
            assert value[0] == "param"
            return self._parameters[value[1].strip('"')]
        return value.lstrip("#")[1:-1]
