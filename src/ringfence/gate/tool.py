"""A registered tool, and how model APIs want it described."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from ringfence.gate.rates import Rate
from ringfence.gate.running import Overruns

if TYPE_CHECKING:
    from ringfence.gate.parameters import Parameters

Check: TypeAlias = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Parameters
    read_only: bool
    rate: Rate | None
    check: Check | None
    timeout: float
    max_result: float
    approval: bool
    overruns: Overruns = field(default_factory=set)

    def described(self, key: str = "parameters") -> dict[str, Any]:
        schema = copy.deepcopy(self.parameters.schema)
        return {"name": self.name, "description": self.description, key: schema}


FORMATS: dict[str, Callable[[Tool], dict[str, Any]]] = {
    "openai": lambda tool: {"type": "function", "function": tool.described()},
    # This API's strict mode is on unless turned off, and has no optional arguments.
    "openai-responses": lambda tool: {"type": "function", **tool.described(), "strict": False},
    "anthropic": lambda tool: tool.described("input_schema"),
    "mcp": lambda tool: {
        **tool.described("inputSchema"),
        "annotations": {"readOnlyHint": tool.read_only},
    },
}
