"""The sandbox provider for Inspect AI, which finds it by entry point: `sandbox="ringfence"`."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any, Literal, overload

from pydantic import BaseModel, PrivateAttr

from ringfence.errors import Denied, PolicyError, SandboxError
from ringfence.integrations import _explained, _needs
from ringfence.policy import Policy, format_size, resolve
from ringfence.policy.kinds import quote
from ringfence.sandbox import internal, pool
from ringfence.sandbox.files.api import READ_LIMIT
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.status import NOT_STARTED, exit_status

with _needs("inspect-ai"):
    import anyio
    from inspect_ai import util
    from inspect_ai.util._subprocess import max_subprocesses_context_var

__all__ = ["RingfenceSandboxEnvironment", "sandbox_spec"]


class _Config(BaseModel, frozen=True):
    """A policy in a form that Inspect can write to its log, and read back for a retry."""

    version: Literal[1] = 1
    policy: dict[str, Any]
    _whole: Policy | None = PrivateAttr(None)  # With the secrets' values, which no log gets.

    def __hash__(self) -> int:
        return hash(frozenset(self.policy))


def sandbox_spec(policy: Policy | None = None, **fields: object) -> util.SandboxEnvironmentSpec:
    """What to give as a task's or a sample's `sandbox`, for a policy that is not in a file."""
    policy = resolve(policy, fields)
    config = _Config(policy={k: v for k, v in policy.to_dict().items() if k in policy.named})
    config._whole = policy  # type: ignore[misc]  # Private attributes are not frozen.
    return util.SandboxEnvironmentSpec("ringfence", config)


def _policy(config: object) -> Policy:
    if config is None:
        return Policy()
    if isinstance(config, _Config):
        return config._whole or Policy(**config.policy)
    if isinstance(config, str):
        return Policy.load(config)
    # A bare Policy would be missing from the log, so a retry would run without it.
    raise PolicyError(
        f"sandbox: Inspect can't log a {type(config).__name__} as ringfence's config; give a "
        "policy file's path, or sandbox=ringfence.integrations.inspect.sandbox_spec(policy)"
    )


@util.sandboxenv(name="ringfence")
class RingfenceSandboxEnvironment(util.SandboxEnvironment):
    """One sample's sandbox. `box` is the `AsyncSandbox`, whose `diff()` a scorer may want."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._own_user: tuple[str, ...] | None = None

    @classmethod
    def default_concurrency(cls) -> int | None:
        return pool.cap() or None

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return _Config(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        _policy(config)  # A bad config fails the task once, and not each of its samples.

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        return {"default": cls(await AsyncSandbox.open(_policy(config)))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, util.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).box.close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        if any("\0" in word for word in cmd):
            raise ValueError("embedded null byte")  # Inspect shows the model this one only.
        most = util.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        limits = self._limits(timeout, 2 * most)  # stdout and stderr share one limit here.
        slot = util.concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)
        with _as_inspect_errors():
            await self._require(user)
            async with slot if concurrency else contextlib.nullcontext():
                result = await self.box.run(cmd, stdin=input, env=env, cwd=cwd, **limits)

        stderr = _explained(result.stderr, result)
        if result.reason == "timeout":
            raise util.SandboxTimeoutError(result.message, result.stdout + stderr, reason="command")
        longest = max(len(result.stdout_bytes), len(result.stderr_bytes))
        if result.truncated or result.reason == "output" or longest > most:
            limit = format_size(min(most, limits["output"]))
            raise util.OutputLimitExceededError(limit, result.stdout[-most:] + stderr[-most:])
        refusal = os.strerror(errno.EACCES)
        if result.exit_code == NOT_STARTED and result.stderr == f"ringfence: {cmd[0]}: {refusal}\n":
            raise PermissionError(errno.EACCES, refusal, cmd[0])
        return util.ExecResult(result.ok, exit_status(result), result.stdout, stderr)

    def _limits(self, timeout: int | None, output: int) -> dict[str, Any]:
        """Inspect's limits replace the policy's defaults, but never raise one that it names."""
        policy = self.box.policy
        limits: dict[str, Any] = {"output": output}
        if timeout:
            limits |= {"timeout": timeout, "cpu_time": None}
        for name in policy.named.intersection(limits):
            if (ceiling := getattr(policy, name)) is not None:
                limits[name] = min(ceiling, limits[name] or ceiling)
        return limits

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_errors():
            await self._require(user)
            await self.box.files.write(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        most, shown = READ_LIMIT, format_size(READ_LIMIT)
        if most > (limits := util.SandboxEnvironmentLimits).MAX_READ_FILE_SIZE:
            most, shown = limits.MAX_READ_FILE_SIZE, limits.MAX_READ_FILE_SIZE_STR
        with _as_inspect_errors():
            await self._require(user)
            data = await internal.read_within(self.box, file, most)
        if data is None:
            raise util.OutputLimitExceededError(shown, None)
        return data.decode() if text else data

    async def _require(self, user: str | None) -> None:
        if user is None:
            return
        if self._own_user is None:
            # Inspect asks for root as a sample starts, so this comes before the agent's code.
            said = await self.box.run(["id"], env={"PATH": "/usr/bin:/bin"})
            found = re.match(r"uid=(\d+)(?:\((.+?)\))?", said.stdout)
            self._own_user = found.groups() if found else ()
        if user not in self._own_user:
            raise util.SandboxUserUnsupportedError(
                f"user: a ringfence sandbox has one user, and it is not {quote(user)}; "
                "leave `user` out"
            )


@contextlib.contextmanager
def _as_inspect_errors() -> Iterator[None]:
    """Inspect shows a model only the errors that it knows; any other ends the sample."""
    try:
        yield
    except Denied as error:
        raise PermissionError(str(error)) from error
    except SandboxError as error:
        raise util.SandboxUnavailableError(str(error)) from error
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        raise PermissionError(error.errno, error.strerror, error.filename) from error
