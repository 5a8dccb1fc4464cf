"""Ready-made policies."""

from ringfence.errors import PolicyError
from ringfence.policy.wording import quote, spell, suggest

_UNHURRIED = {"timeout": None, "cpu_time": None, "output": None}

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
        **_UNHURRIED,
        "memory": "4GiB",
        "disk": "20GiB",
        "processes": 1024,
        "git_settings": True,
    },
    "service": {"workspace": None, **_UNHURRIED, "memory": "1GiB"},
    "trust-low": {"workspace": None, "read_only": True, "tools": "read_only"},
    "trust-medium": {"write": ("~",), "tools": "approved"},
    # Measuring what was written would mean walking every disk.
    "trust-high": {"write": ("/",), "host_network": True, "tools": "all", "disk": None},
}


def check_preset(name: object) -> str:
    """A preset's name as the table spells it."""
    if isinstance(name, str) and (spelt := spell(name).replace("_", "-")) in PRESETS:
        return spelt
    raise PolicyError(f"unknown preset {quote(name)}; {suggest(name, PRESETS)}")


def preset_fields(name: str) -> dict[str, object]:
    """The fields that a preset sets. Those of "dev" depend on the caller's tools."""
    name = check_preset(name)
    if name != "dev":
        return PRESETS[name]
    from ringfence.policy.toolchains import PASSED_VARIABLES, tool_folders

    found = {"read": tool_folders(), "pass_env": PASSED_VARIABLES}
    return PRESETS[name] | found
