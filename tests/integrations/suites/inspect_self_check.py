"""Inspect's own checks of a provider, unmodified."""

import pytest
import pytest_asyncio
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")

# This check expects a timeout of 2 s to end `sleep 4`. The others leave 10 s or more.
test_exec_timeout = pytest.mark.timing(self_check.test_exec_timeout)


@pytest_asyncio.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_ROOT:
        reason = "it adds an account as root, and a sandbox has one user"
        request.applymarker(
            pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True)
        )
    provider = registry_find_sandboxenv("ringfence")
    environments = await provider.sample_init("self-check", None, {})
    yield environments["default"]
    await provider.sample_cleanup("self-check", None, environments, False)
