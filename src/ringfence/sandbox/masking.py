"""Takes secrets out of all that a sandbox says."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ringfence.policy import Policy
from ringfence.result import CellError, Denial, Result

if TYPE_CHECKING:
    from ringfence.redaction import Redactor


def redactor_for(policy: Policy, secrets: Mapping[str, str]) -> Redactor | None:
    if not (secrets or policy.redact):
        return None
    from ringfence.redaction import Redactor

    return Redactor(secrets, patterns=policy.redact)


def mask_denial(denial: Denial, redactor: Redactor) -> Denial:
    target, fix = redactor.text(denial.target), redactor.text(denial.fix)
    return Denial(denial.kind, target, fix, denial.allow if fix == denial.fix else None)


def mask_cell(result: Result, redactor: Redactor) -> Result:
    error = result.error and CellError(*map(redactor.text, dataclasses.astuple(result.error)))
    displays = [
        {
            kind: data if isinstance(data, bytes) else redactor.value(data)
            for kind, data in shown.items()
        }
        for shown in result.displays
    ]
    value, message = result.value and redactor.text(result.value), redactor.text(result.message)
    return dataclasses.replace(result, value=value, error=error, displays=displays, message=message)
