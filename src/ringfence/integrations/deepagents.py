"""A sandbox back end for LangChain's deepagents."""

from __future__ import annotations

import errno

from ringfence.errors import Denied, PolicyError
from ringfence.integrations import _explained, _needs
from ringfence.sandbox import internal
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.sandbox.sync import Sandbox
from ringfence.status import NOT_STARTED, exit_status
from ringfence.waiting import block

with _needs("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

__all__ = ["RingfenceSandbox"]

_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
    **dict.fromkeys((errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP), "invalid_path"),
}


class RingfenceSandbox(BaseSandbox):
    """An agent's `backend`, over an open `Sandbox` or `AsyncSandbox` that the caller closes."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise PolicyError(
                f"sandbox: give a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}"
            )
        self._box = internal.unwrap(sandbox)

    @property
    def id(self) -> str:
        return self._box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return block(self.aexecute(command, timeout=timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return block(self.aupload_files(files))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return block(self.adownload_files(paths))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        policy = self._box.policy
        # The model chooses `timeout`, so it can only shorten the policy's.
        seconds = min(filter(None, (timeout, policy.timeout)), default=None)
        overflow = policy.overflow if "overflow" in policy.named else "truncate"
        try:
            result = await self._box.run(command, timeout=seconds, overflow=overflow)
        except (Denied, PolicyError) as error:
            return ExecuteResponse(f"ringfence: {error}\n", NOT_STARTED)
        output = _explained(result.stdout + result.stderr, result)
        return ExecuteResponse(output, exit_status(result), result.truncated)

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                await self._box.files.write(_absolute(path), content)
            except (OSError, ValueError) as error:
                response.error = _code(error)
        return responses

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = await self._box.files.read(_absolute(response.path))
            except (OSError, ValueError) as error:
                response.error = _code(error)
        return responses


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(path)
    return path


def _code(error: OSError | ValueError) -> str:
    if isinstance(error, OSError):
        return _FILE_ERRORS.get(error.errno, error.strerror or str(error))
    return str(error) if isinstance(error, PolicyError) else "invalid_path"
