"""The OpenAI Agents SDK: `SandboxRunConfig(client=RingfenceSandboxClient())`."""

from __future__ import annotations

import asyncio
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, cast

from ringfence.errors import Denied, PolicyError, SandboxError
from ringfence.integrations import _explained, _needs
from ringfence.integrations._openai_files import HiddenFiles, hidden_files, snapshot_without
from ringfence.integrations._openai_processes import Processes
from ringfence.policy import Policy, resolve
from ringfence.sandbox import internal
from ringfence.sandbox.approver import Approve
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.sandbox.session import OnEvent
from ringfence.status import NOT_STARTED, exit_status

with _needs("openai-agents"):
    from agents.sandbox import Manifest, errors
    from agents.sandbox.entries import LocalDir
    from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
    from agents.sandbox.session.dependencies import Dependencies
    from agents.sandbox.session.manager import Instrumentation
    from agents.sandbox.session.pty_types import PtyExecUpdate
    from agents.sandbox.session.sandbox_client import BaseSandboxClient
    from agents.sandbox.session.sandbox_session import SandboxSession
    from agents.sandbox.session.sandbox_session_state import SandboxSessionState
    from agents.sandbox.session.workspace_payloads import coerce_write_payload
    from agents.sandbox.snapshot import NoopSnapshot, SnapshotBase, SnapshotSpec, resolve_snapshot
    from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

__all__ = ["RingfenceSandboxClient"]

_GZIP = b"\x1f\x8b"
_ONE_USER = "a sandbox has one user; leave out `run_as`, `user`, `users` and `groups`"


class _State(SandboxSessionState):
    """A session's stored state. It holds no policy, so a tampered one can't widen the sandbox."""

    type: Literal["ringfence"] = "ringfence"
    version: Literal[1] = 1


class RingfenceSandboxClient(BaseSandboxClient[None]):
    """Gives each session a sandbox with this policy, which no manifest or stored state widens."""

    backend_id = "ringfence"
    supports_default_options = True

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        exposed_ports: Iterable[int] = (),
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **fields: object,
    ) -> None:
        self._policy = resolve(policy, fields)
        self._ports = tuple(exposed_ports)
        self._hooks: dict[str, Any] = {"on_event": on_event, "approve": approve}
        self._instrumentation = instrumentation
        self._dependencies = dependencies
        self._live: dict[uuid.UUID, _Session] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise PolicyError("options: give the settings to RingfenceSandboxClient(...) instead")
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        if manifest.root not in (Manifest().root, self._policy.workspace):
            raise PolicyError(
                f"manifest root: {manifest.root!r} is not the policy's workspace; "
                "leave it out, or pass that folder as `workspace`"
            )
        name = uuid.uuid4()
        stored = resolve_snapshot(snapshot, str(name))
        return self._session(_State(session_id=name, manifest=manifest, snapshot=stored))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, _State):
            raise TypeError(f"this state is of a {state.type!r} sandbox, not of a ringfence one")
        state.assert_path_grants_rebound()
        return self._session(state)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)

    def sandbox(self, session: SandboxSession) -> AsyncSandbox:
        """A started session's sandbox, as for `diff` and `commit`."""
        return cast(_Session, session._inner).box

    def _session(self, state: _State) -> SandboxSession:
        state.exposed_ports = self._ports
        inner = self._live.get(state.session_id) or _Session(self, state)
        inner.state = state
        return self._wrap_session(inner, instrumentation=self._instrumentation)


class _Session(BaseSandboxSession):
    def __init__(self, client: RingfenceSandboxClient, state: _State) -> None:
        self.state = state
        self._client = client
        self._policy = policy = client._policy
        # The host's folder is then the only copy, which a snapshot must never overwrite.
        self._on_host = bool(policy.workspace) and policy.workspace_mode != "overlay"
        self._box: AsyncSandbox | None = None
        self._env: dict[str, str] = {}
        self._hidden: HiddenFiles = {}
        self._endpoints: dict[int, ExposedPortEndpoint] = {}
        self._processes = Processes()

    @property
    def box(self) -> AsyncSandbox:
        if self._box is None:
            raise SandboxError("the session is not running; use `async with session`")
        return self._box

    async def running(self) -> bool:
        return self._box is not None and not internal.problem(self._box)

    async def start(self) -> None:
        attached = await self.running()
        try:
            await super().start()
        except BaseException:
            if not attached:
                await self._shutdown_backend()
            raise

    async def _open(self, snapshot: str | None = None) -> None:
        box = await AsyncSandbox.open(self._policy, snapshot=snapshot, **self._client._hooks)
        try:
            await self._shutdown_backend()
        finally:  # Even if cancelled, or the new sandbox would never be closed.
            self._box = box
            self._client._live[self.state.session_id] = self
        self.state.manifest = self.state.manifest.model_copy(update={"root": box.cwd})

    async def _ensure_backend_started(self) -> None:
        alive = await self.running()
        self._set_start_state_preserved(
            (alive or self._on_host) and self.state.workspace_root_ready
        )
        if not alive:
            await self._open()
        await self._validate_manifest_application()
        self._env = await self.state.manifest.environment.resolve()
        if self._on_host:
            if await self.state.snapshot.restorable(dependencies=self.dependencies):
                raise PolicyError('snapshot: restoring one needs workspace_mode="overlay"')
            self.state.snapshot = NoopSnapshot(id=self.state.snapshot.id)

    async def _validate_manifest_application(
        self, *, manifest: Manifest | None = None, **how: Any
    ) -> None:
        await super()._validate_manifest_application(manifest=manifest, **how)
        manifest = manifest or self.state.manifest
        if manifest.users or manifest.groups:
            raise PolicyError(f"manifest users: {_ONE_USER}")
        if manifest.mount_targets():
            raise PolicyError("manifest mounts: mount it on the host, and add it to `read`")
        for grant in manifest.extra_path_grants:
            if grant.host_path not in (None, grant.path):
                raise PolicyError(f"manifest host_path: {grant.host_path!r} can't be moved inside")
            if self._box and not await self._offers(grant.path):
                raise PolicyError(
                    f"manifest extra_path_grants: the policy doesn't give {grant.path!r}; "
                    "add it to `read` or `write`"
                )
        if self._policy.hide:
            # The SDK copies from the current folder and the grants, and from nowhere else.
            sources = [".", *(grant.path for grant in manifest.extra_path_grants)]
            for _, entry in manifest.iter_entries():
                sources += [str(entry.src)] if isinstance(entry, LocalDir) and entry.src else []
            self._hidden = await asyncio.to_thread(hidden_files, self._policy, sources)

    def _refuse_hidden(self, data: io.IOBase) -> None:
        """Check the open file against `hide`, since a loaded skill is in no manifest."""
        try:
            info = os.fstat(data.fileno())
        except (OSError, AttributeError):
            return  # `data` is not a host file.
        if path := self._hidden.get((info.st_dev, info.st_ino)):
            raise PolicyError(
                f"hide: it covers {path!r}, which would be copied in; leave that out of the "
                "manifest, or pass its folder as `workspace`"
            )

    async def _offers(self, path: str) -> bool:
        try:
            await self.box.files.stat(path)
        except OSError:
            return False
        return True

    async def _shutdown_backend(self) -> None:
        box, self._box = self._box, None
        self._client._live.pop(self.state.session_id, None)
        self._processes.running.clear()
        self._endpoints.clear()
        if box:
            await box.close()

    # Commands

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _refuse_user(user)
        # Not the SDK's login shell, whose profile would replace the policy's PATH.
        return super()._prepare_exec_command(
            *command, shell=["sh", "-c"] if shell is True else shell, user=None
        )

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        limit = self._timeout(timeout)
        try:
            result = await self.box.run(list(map(str, command)), env=self._env, timeout=limit)
        except Denied as error:
            return ExecResult(stdout=b"", stderr=str(error).encode(), exit_code=NOT_STARTED)
        if result.reason == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=limit)
        stderr = _explained(result.stderr_bytes.decode(errors="surrogateescape"), result)
        return ExecResult(
            stdout=result.stdout_bytes,
            stderr=stderr.encode(errors="surrogateescape"),
            exit_code=exit_status(result),
        )

    def _timeout(self, asked: float | None) -> float | None:
        return min(
            (each for each in (asked, self._policy.timeout) if each is not None), default=None
        )

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        try:
            # The SDK's shell tool starts every command this way, so the limits of a run apply.
            process = await self.box.spawn(
                self._prepare_exec_command(*command, shell=shell, user=user),
                pty=tty,
                env=self._env,
                timeout=self._timeout(timeout),
                cpu_time=self._policy.cpu_time,
                output=self._policy.output,
            )
        except Denied as error:
            return PtyExecUpdate(None, str(error).encode(), NOT_STARTED, None)
        return await self._processes.add(process, tty, yield_time_s, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        running = self._processes.running
        self._resolve_pty_session_entry(pty_processes=running, session_id=session_id)  # Or raises.
        return await self._processes.write(session_id, chars, yield_time_s, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._processes.kill_all()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._endpoints:
            self._endpoints[port] = ExposedPortEndpoint(*await self.box.expose(port))
        return self._endpoints[port]

    # Files

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse_user(user)
        try:
            return io.BytesIO(await self.box.files.read(self.normalize_path(path)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        await self._write_new_file(path, data, user=user)

    async def _write_new_file(
        self,
        path: Path,
        data: io.IOBase,
        *,
        user: str | User | None = None,
        owner_only: bool = False,
    ) -> None:
        _refuse_user(user)
        self._refuse_hidden(data)
        target = self.normalize_path(path, for_write=True)
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            await self.box.files.write(target, content, 0o600 if owner_only else None)
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(
                path=target, cause=error, message=str(error)
            ) from error

    # Snapshots

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        return is_running  # A sandbox that never stopped is newer than its snapshot.

    async def _clear_workspace_root_on_resume(self) -> None:
        """Restoring drops what the snapshot lacks, and leaves what is unchanged alone."""

    async def _persist_snapshot(self) -> None:
        if await self.running():  # The SDK also stops a session whose start failed.
            await super()._persist_snapshot()

    async def persist_workspace(self) -> io.IOBase:
        skipped = {PurePosixPath(path) for path in self._persist_workspace_skip_relpaths()}
        with tempfile.TemporaryDirectory() as folder:
            whole = await self.box.snapshot(Path(folder, "snapshot"))
            kept = (
                await asyncio.to_thread(snapshot_without, whole, skipped)
                if skipped
                else whole.open("rb")
            )
        return cast(io.IOBase, kept)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        stream = cast(IO[bytes], data)
        head = stream.read(len(_GZIP))
        if head != _GZIP:  # The plain tar of another client, which only the sandbox parses.
            (await self.box.run(["tar", "-xf", "-"], stdin=head + stream.read())).check()
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(head)
            await asyncio.to_thread(lambda: shutil.copyfileobj(stream, file))
            file.flush()
            await self._open(file.name)


def _refuse_user(user: str | User | None) -> None:
    if user:
        raise PolicyError(f"user: {_ONE_USER}")
