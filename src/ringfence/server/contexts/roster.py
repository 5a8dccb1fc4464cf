"""The code contexts of one sandbox."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Mapping

from ringfence.policy import run_limits
from ringfence.result import Result
from ringfence.sandbox.context import Context
from ringfence.sandbox.session import OnOutput
from ringfence.server.contexts import magics
from ringfence.server.envd.allowances import Allowance
from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted

MAX_CONTEXTS = 16  # besides each language's default one
MAX_CELLS = 32
MAX_OUTPUT = 16 << 20  # of one cell, where the policy has no limit: the server holds it all
_QUICK = 4096  # characters of code that can be read without holding up other clients


class Entry:
    """A context as its client knows it, which is the same one after a restart."""

    def __init__(self, hosted: Hosted, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._hosted = hosted
        self._renew()

    def _renew(self) -> None:
        self.context = Context(self._hosted.box, self.language, self._hosted.env, self.cwd)
        self.count = 0

    async def restart(self) -> None:
        old = self.context
        self._renew()
        await old.close()

    async def execute(
        self, code: str, env: Mapping[str, str], on_output: OnOutput
    ) -> tuple[Result, int]:
        """The cell's result, and its number in this context."""
        context, cell = self.context, magics.Cell(code, [])
        self.count = number = self.count + 1
        if self.language == "python" and len(code) < _QUICK:
            cell = magics.translate(code)
        elif self.language == "python":
            cell = await asyncio.to_thread(magics.translate, code)
        limits = run_limits(self._hosted.box.policy, {})
        if limits.output is None:
            limits = limits._replace(output=MAX_OUTPUT, overflow="truncate")
        return await context.execute(cell.code, limits, env, on_output, cell.commands), number


class Roster:
    def __init__(self, hosted: Hosted) -> None:
        self.entries: dict[str, Entry] = {}
        self.cells = Allowance(MAX_CELLS, "cells running or waiting")
        self._hosted = hosted
        self._defaults: dict[str, Entry] = {}

    def default(self, language: str) -> Entry:
        if language not in self._defaults:
            self._defaults[language] = self._add(language, self._hosted.box.cwd)
        return self._defaults[language]

    def create(self, language: str, cwd: str) -> Entry:
        if len(self.entries) - len(self._defaults) >= MAX_CONTEXTS:
            raise HttpError(409, f"a sandbox can have {MAX_CONTEXTS} contexts; remove one first")
        return self._add(language, cwd)

    def _add(self, language: str, cwd: str) -> Entry:
        entry = Entry(self._hosted, language, cwd)
        self.entries[entry.id] = entry
        return entry

    def find(self, context_id: str) -> Entry:
        if context_id not in self.entries:
            raise HttpError(404, f"the context {context_id[:80]!r} was not found; create one")
        return self.entries[context_id]

    async def remove(self, context_id: str) -> None:
        entry = self.entries.pop(self.find(context_id).id)
        if self._defaults.get(entry.language) is entry:
            del self._defaults[entry.language]
        await entry.context.close()

    def close(self) -> None:
        """Their programs ended with the box."""
        self.entries.clear()
        self._defaults.clear()
