"""Fuzz targets for the parsers that ringfence has of its own. See `python -m fuzz --help`.

A target is a module with `check(data)`, which raises if an invariant is broken, and `seeds()`.
"""

import importlib
from pathlib import Path
from types import ModuleType

TARGETS = (
    *("frames", "records", "guest", "tunnel", "snapshot"),
    *("hosts", "paths", "dns", "sniff", "packets", "framing", "gitindex", "gitconfig"),
)
FINDINGS = Path(__file__).parent / "findings"


def load(name: str) -> ModuleType:
    return importlib.import_module(f"fuzz.targets.{name}")


def inputs(name: str) -> list[bytes]:
    """A target's seeds, and each input that has ever broken it."""
    return [
        *load(name).seeds(),
        *(path.read_bytes() for path in sorted(FINDINGS.glob(f"{name}-*"))),
    ]
