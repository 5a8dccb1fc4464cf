"""The synchronous API. Each call runs the asynchronous one to its end on the calling thread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from ringfence.policy import Policy
from ringfence.sandbox import one_shot
from ringfence.sandbox.approver import Approve
from ringfence.sandbox.job_specs import StrPath
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.sandbox.session import OnEvent
from ringfence.waiting import attribute, block, converted, enter, iterate, method

if TYPE_CHECKING:
    from ringfence.gate import Grant
    from ringfence.sandbox.files.api import Files

run = one_shot.run_blocking
run_code = one_shot.run_code_blocking


class Process:
    __doc__ = AsyncProcess.__doc__

    def __init__(self, wrapped: AsyncProcess) -> None:
        self._wrapped = wrapped

    write = method(AsyncProcess.write)
    close_stdin = method(AsyncProcess.close_stdin)
    output = converted(AsyncProcess.output, iterate)
    chunks = converted(AsyncProcess.chunks, iterate)
    resize = method(AsyncProcess.resize)
    signal = method(AsyncProcess.signal)
    kill = method(AsyncProcess.kill)
    wait = method(AsyncProcess.wait)


class Sandbox:
    __doc__ = AsyncSandbox.__doc__

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        snapshot: StrPath | None = None,
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        grant: Grant | None = None,
        **fields: object,
    ) -> None:
        self._wrapped = AsyncSandbox(
            policy, snapshot=snapshot, on_event=on_event, approve=approve, grant=grant, **fields
        )
        try:
            block(self._wrapped.__aenter__())
        except KeyboardInterrupt:  # Ctrl-C may come when the sandbox is open already.
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def files(self) -> Files:
        """The files as the sandbox sees them."""
        from ringfence.sandbox.files.api import Files

        return Files(self._wrapped.files)

    id: str = attribute("id")
    cwd: str = attribute("cwd")
    policy: Policy = attribute("policy")
    backend: str = attribute("backend")
    enforced: dict[str, str] = attribute("enforced")

    run = method(AsyncSandbox.run)
    run_code = method(AsyncSandbox.run_code)
    shell = method(AsyncSandbox.shell)
    run_cell = method(AsyncSandbox.run_cell)
    spawn = converted(AsyncSandbox.spawn, lambda started: Process(block(started)))
    changes = method(AsyncSandbox.changes)
    diff = method(AsyncSandbox.diff)
    ref_changes = method(AsyncSandbox.ref_changes)
    commit = method(AsyncSandbox.commit)
    rollback = method(AsyncSandbox.rollback)
    snapshot = method(AsyncSandbox.snapshot)
    fork = converted(AsyncSandbox.fork, lambda opened: _wrap(block(opened)))
    expose = method(AsyncSandbox.expose)
    elevate = converted(AsyncSandbox.elevate, enter)
    usage = method(AsyncSandbox.usage)
    close = method(AsyncSandbox.close)


def _wrap(wrapped: AsyncSandbox) -> Sandbox:
    sandbox = object.__new__(Sandbox)
    sandbox._wrapped = wrapped
    return sandbox
