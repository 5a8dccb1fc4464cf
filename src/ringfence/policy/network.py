"""The values of the network's fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from ringfence.errors import PolicyError
from ringfence.policy import kinds
from ringfence.policy.kinds import Kind
from ringfence.policy.variables import Variables
from ringfence.policy.wording import quote


class Secret:
    """A value that a sandbox can send to `hosts` but never sees.

    With no `value`, it is the caller's variable of the same name.
    """

    __slots__ = ("hosts", "value")
    hosts: tuple[str, ...]
    value: str | None

    def __init__(self, hosts: str | Iterable[str], value: str | None = None) -> None:
        rules = HOSTS.parse(hosts, "")
        if not rules or any(rule.partition(":")[0] == "*" for rule in rules):
            raise PolicyError('a secret needs the hosts that it is for, like ["api.example.com"]')
        if value is not None:
            check_secret(value)
        object.__setattr__(self, "hosts", rules)
        object.__setattr__(self, "value", value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Secret is frozen")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and (self.hosts, self.value) == (other.hosts, other.value)

    def __hash__(self) -> int:
        return hash((self.hosts, self.value))

    def __reduce__(self) -> tuple[object, ...]:
        return Secret, (self.hosts, self.value)

    def __repr__(self) -> str:
        return f"Secret({list(self.hosts)!r}{'' if self.value is None else ', value=…'})"


def check_secret(value: object) -> None:
    # The value is never quoted in an error.
    if not isinstance(value, str) or not value or not value.isprintable() or value != value.strip():
        raise PolicyError(
            "a secret's value must be one line of text with no space at its ends, as it goes into "
            "a header; check for a stray newline"
        )


def _rule(value: object, base: str) -> str:
    from ringfence.policy.hosts import parse_rule

    if not isinstance(value, str):
        raise PolicyError(f"{quote(value)} is not a host; give it as a string")
    return str(parse_rule(value))


def _pins(value: object, base: str) -> Variables:
    pins = {}
    for name, address in kinds.VARIABLES.parse(value, base).items():
        from ringfence.policy.hosts import parse_host

        host, target = parse_host(name.strip()), parse_host(address.strip())
        if not isinstance(host, str) or target is None or isinstance(target, str):
            raise PolicyError(
                f"{quote(name)} = {quote(address)} is not a name and an address; "
                'write it like {"example.com": "192.0.2.1"}'
            )
        pins[host] = str(target)
    return Variables(pins)


def _secrets(value: object, base: str) -> Variables:
    found: dict[str, Any] = {}
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [_assignment(item) for item in kinds.items(value)]
    for key, given in pairs:
        if len(names := kinds.VARIABLE_NAMES.parse(key, base)) != 1:
            raise PolicyError(f"{quote(key)} is not one variable's name; give each secret its own")
        name = names[0]
        if isinstance(given, Mapping):
            if not set(given) <= {"hosts", "value"}:
                raise PolicyError(f"{quote(name)} takes only `hosts` and `value`; remove the rest")
            given = Secret(given.get("hosts", ()), given.get("value"))
        elif not isinstance(given, Secret):
            try:
                given = Secret(given)
            except PolicyError:
                # It may well be the value itself, so it isn't quoted.
                raise PolicyError(
                    f"{quote(name)} needs the hosts that it is for; write "
                    'Secret(["api.example.com"], value), or NAME=api.example.com'
                ) from None
        found[name] = Secret(found[name].hosts + given.hosts) if name in found else given
    return Variables(found)


def _assignment(item: object) -> tuple[str, str]:
    if not isinstance(item, str) or "=" not in item:
        raise PolicyError("write each as NAME=HOST, with the value in your variable NAME")
    name, _, host = item.partition("=")
    return name, host


def _show_secrets(secrets: Mapping[str, Secret]) -> str:
    return ", ".join(f"{name}={host}" for name, secret in secrets.items() for host in secret.hosts)


HOSTS = kinds.list_of("HOST", _rule, commas=True)
PINS = Kind("NAME=ADDRESS", _pins, kinds.VARIABLES.show, Variables.__or__)
SECRETS = Kind("NAME=HOST", _secrets, _show_secrets, Variables.__or__)
