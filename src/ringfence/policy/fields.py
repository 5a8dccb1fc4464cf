"""The one table of policy fields, and the presets.

Validation, flags and the reference page all come from the table.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from ringfence.errors import PolicyError
from ringfence.policy import kinds
from ringfence.policy.kinds import Kind, Variables, quote, spell, suggest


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
                # The entry may be the secret's value, so the error doesn't quote it.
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


ISOLATION = "Isolation"
FILES = "Files"
NETWORK = "Network"
PER_RUN = "Limits per run"
PER_SANDBOX = "Limits per sandbox"
PRIVILEGE = "Privilege"
ENVIRONMENT = "Environment"
RULES = "Rules"


class Field:
    """One row of the table. A keyword adds to a field that `protects`, and never replaces it."""

    __slots__ = ("default", "group", "help", "kind", "protects")

    def __init__(self, group: str, kind: Kind, default: object, help: str, protects: bool) -> None:
        self.group = group
        self.kind = kind
        self.default = kind.parse(default, "")
        self.help = help
        self.protects = protects

    def show(self, value: object) -> str:
        """A parsed value as a person would write it."""
        return "none" if value is None else self.kind.show(value)


def _row(group: str, kind: Kind, default: object, help: str, protects: bool = False) -> Any:
    # Typed as Any so that a row can stand where the type checker expects the field's value.
    return Field(group, kind, default, help, protects)


class Fields:
    """The attributes of a `Policy`. Each instance holds a parsed value in place of each row."""

    isolation: str = _row(
        ISOLATION,
        kinds.choice("none", "process", "container", "vm", "wasm"),
        "process",
        "The weakest level of isolation accepted.",
    )
    backend: str = _row(
        ISOLATION,
        kinds.NAME,
        "auto",
        "The back end; auto takes the first that enforces the policy.",
    )
    image: str | None = _row(
        ISOLATION,
        kinds.IMAGE,
        None,
        "The root to run in: a registry reference, or the path of an archive or a folder.",
    )

    workspace: str | None = _row(
        FILES, kinds.FOLDER, None, "The folder to work in; none gives an empty scratch folder."
    )
    workspace_mode: str = _row(
        FILES,
        kinds.choice("overlay", "write", "read"),
        "overlay",
        "overlay keeps changes apart until they are committed; write changes the real folder; "
        "read allows no changes.",
    )
    whole_repository: bool = _row(
        FILES,
        kinds.SWITCH,
        False,
        "In a subfolder of a git repository, the rest of it can be read, and git works.",
    )
    read: tuple[str, ...] = _row(FILES, kinds.PATHS, (), "Host paths that can be read.")
    write: tuple[str, ...] = _row(FILES, kinds.PATHS, (), "Host paths that can be changed.")
    hide: tuple[str, ...] = _row(
        FILES, kinds.PATTERNS, (), "Paths or globs to hide; wins over the rest.", protects=True
    )
    read_only: bool = _row(FILES, kinds.SWITCH, False, "Only the temp folder is writable.")
    noexec: bool = _row(FILES, kinds.SWITCH, False, "Files in writable places can't be executed.")
    devices: tuple[str, ...] = _row(FILES, kinds.DEVICES, (), "Paths under /dev to expose, or gpu.")

    allow_hosts: tuple[str, ...] = _row(
        NETWORK, HOSTS, (), "Hosts, addresses or requests that can be reached."
    )
    deny_hosts: tuple[str, ...] = _row(
        NETWORK, HOSTS, (), "Those that can't; wins over allow_hosts.", protects=True
    )
    pin_hosts: Mapping[str, str] = _row(NETWORK, PINS, {}, "Fixed addresses for names.")
    secrets: Mapping[str, Secret] = _row(
        NETWORK, SECRETS, {}, "Variables that can be sent to their hosts, but not read."
    )
    host_network: bool = _row(NETWORK, kinds.SWITCH, False, "Share the host's network, unfiltered.")
    bandwidth: int | None = _row(NETWORK, kinds.RATE, None, "Network traffic each second.")

    timeout: float | None = _row(PER_RUN, kinds.TIME, 60, "Wall time.")
    cpu_time: float | None = _row(PER_RUN, kinds.TIME, 30, "CPU time of the whole process tree.")
    output: int | None = _row(PER_RUN, kinds.size(), 2**20, "Bytes on stdout and stderr.")
    overflow: str = _row(
        PER_RUN,
        kinds.choice("kill", "truncate"),
        "kill",
        "Past the output limit: end the run, or keep the head and tail and let it finish.",
    )

    memory: int | None = _row(
        PER_SANDBOX, kinds.size(least=6 * 2**20), 256 * 2**20, "Memory of all processes together."
    )
    disk: int | None = _row(PER_SANDBOX, kinds.size(), 100 * 2**20, "Space for files written.")
    processes: int | None = _row(
        PER_SANDBOX, kinds.count(), 64, "Processes and threads at once; Node needs 11, a JVM 20."
    )
    open_files: int | None = _row(
        PER_SANDBOX, kinds.count(least=16), 1024, "Open descriptors in each process."
    )
    stack: int | None = _row(
        PER_SANDBOX, kinds.size(least=128 * 2**10), 8 * 2**20, "Stack of each process."
    )
    cpus: float | None = _row(PER_SANDBOX, kinds.CORES, None, "CPU share in cores, such as 0.5.")
    disk_rate: int | None = _row(
        PER_SANDBOX, kinds.RATE, None, "Bytes written to disk each second."
    )
    lifetime: float | None = _row(PER_SANDBOX, kinds.TIME, None, "Time until the sandbox is ended.")

    non_root: bool = _row(PRIVILEGE, kinds.SWITCH, True, "Run as a user other than root.")
    drop_capabilities: bool = _row(PRIVILEGE, kinds.SWITCH, True, "Hold no Linux capabilities.")
    no_new_privileges: bool = _row(
        PRIVILEGE, kinds.SWITCH, True, "Setuid programs and file capabilities grant nothing."
    )
    seccomp: str | None = _row(
        PRIVILEGE,
        kinds.PROFILE,
        "default",
        "The system call filter: the built-in allowlist, none, or a profile in Docker's format.",
    )
    apparmor: str | None = _row(PRIVILEGE, kinds.LABEL, None, "The AppArmor profile to run under.")
    selinux: str | None = _row(PRIVILEGE, kinds.LABEL, None, "The SELinux context to run in.")

    env: Mapping[str, str] = _row(ENVIRONMENT, kinds.VARIABLES, {}, "Variables to set.")
    pass_env: tuple[str, ...] = _row(
        ENVIRONMENT, kinds.VARIABLE_NAMES, (), "The caller's variables to pass in, by name."
    )
    git_settings: bool = _row(
        ENVIRONMENT,
        kinds.SWITCH,
        False,
        "Git gets the caller's identity, global ignore rules and harmless settings.",
    )
    python: str | None = _row(
        ENVIRONMENT,
        kinds.PROGRAM,
        None,
        "The interpreter; none is the caller's, with its packages.",
    )
    preload: tuple[str, ...] = _row(
        ENVIRONMENT, kinds.MODULES, (), "Python modules to import ahead of need."
    )

    allow_commands: tuple[str, ...] | None = _row(
        RULES, kinds.COMMANDS, None, "The only programs that may be run; none allows any."
    )
    deny_patterns: tuple[str, ...] = _row(
        RULES, kinds.REGEXES, (), "Regular expressions that no command may match.", protects=True
    )
    allow_imports: tuple[str, ...] | None = _row(
        RULES, kinds.IMPORTS, None, "The only modules that code may import; none allows any."
    )
    restricted: bool = _row(
        RULES,
        kinds.SWITCH,
        False,
        "Hold Python to RestrictedPython's subset; imports and commands must then be listed.",
    )
    tools: str = _row(
        RULES,
        kinds.choice("approved", "all", "read_only"),
        "approved",
        "Which of a grant's tools can be called: those it names, all, or the read-only ones.",
    )
    audit: str | None = _row(
        RULES, kinds.LOG, None, "The audit log; default is the one in the state folder."
    )
    redact: bool = _row(RULES, kinds.SWITCH, False, "Mask common keys and tokens in output.")
    explain: bool = _row(
        RULES, kinds.SWITCH, False, "Record refused paths and system calls too; it is slower."
    )


FIELDS: dict[str, Field] = {k: row for k, row in vars(Fields).items() if isinstance(row, Field)}


def parse_fields(given: Mapping[str, object], base: str = "") -> dict[str, Any]:
    """Parse each value given, with relative paths starting from `base`."""
    parsed = {}
    for name, value in given.items():
        field = FIELDS.get(name)
        if field is None:
            raise PolicyError(f"unknown field {quote(name)}; {suggest_field(name)}")
        try:
            parsed[name] = field.kind.parse(value, base)
        except PolicyError as error:
            raise PolicyError(f"{name}: {error}") from None
    return parsed


def suggest_field(wrong: object) -> str:
    """The advice to give for an unknown field name."""
    if wrong == "preset":
        return "pass Policy.preset(name) as the policy"
    return suggest(wrong, FIELDS)


_UNLIMITED_RUNS = {"timeout": None, "cpu_time": None, "output": None}

PRESETS: dict[str, dict[str, object]] = {
    "default": {},
    "strict": {
        "isolation": "container",
        "read_only": True,
        "noexec": True,
        "redact": True,
        "timeout": 10,
        "cpu_time": 5,
        "memory": "64MiB",
        "processes": 1,
    },
    "dev": {
        "workspace_mode": "write",
        "whole_repository": True,
        **_UNLIMITED_RUNS,
        "memory": "4GiB",
        "disk": "20GiB",
        "processes": 1024,
        "git_settings": True,
    },
    "service": {"workspace": None, **_UNLIMITED_RUNS, "memory": "1GiB"},
    "trust-low": {"workspace": None, "read_only": True, "tools": "read_only"},
    "trust-medium": {"write": ("~",), "tools": "approved"},
    # Measuring what was written would mean walking every disk.
    "trust-high": {"write": ("/",), "host_network": True, "tools": "all", "disk": None},
}


def check_preset(name: object) -> str:
    """Return the preset's name as `PRESETS` spells it, or raise `PolicyError`."""
    if isinstance(name, str) and (spelt := spell(name).replace("_", "-")) in PRESETS:
        return spelt
    raise PolicyError(f"unknown preset {quote(name)}; {suggest(name, PRESETS)}")
