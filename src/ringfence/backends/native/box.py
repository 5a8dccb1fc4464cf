"""TRANSITIONAL: use `backends.forked`, and delete this file."""

from typing import Any

from ringfence.backends import forked
from ringfence.backends.box import Box


class Source(forked.Source):
    def __init__(self, fork_server: Any, plan: Any, *rest: Any) -> None:
        own, git_layer = plan.pop("own folders"), plan.pop("git layer", "")
        super().__init__(
            fork_server, plan, *rest, own_folders=own, layer=plan["layer"], git_layer=git_layer
        )


class NativeBox(Box):
    def __init__(self, source: Source, expected: str, beside: Box | None = None) -> None:
        vars(self).update(vars(forked.start(source, expected, beside)))
