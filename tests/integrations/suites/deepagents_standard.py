"""LangChain's standard tests of a sandbox, unmodified."""

import pytest
from langchain_tests import integration_tests

from ringfence import Sandbox
from ringfence.integrations.deepagents import RingfenceSandbox

EXPECTED_TO_FAIL = {
    "test_write_existing_file_fails": "deepagents' own `write` is documented to overwrite",
    "test_glob_with_directories": "deepagents' own `glob` matches files only",
    **dict.fromkeys(
        (
            "test_glob",
            "test_glob_basic_pattern",
            "test_glob_hidden_files_explicitly",
            "test_glob_with_character_class",
            "test_glob_with_question_mark",
        ),
        "it wants relative paths, and deepagents' deny rules rely on absolute ones",
    ),
}


@pytest.fixture(autouse=True)
def expected_failures(request):
    if reason := EXPECTED_TO_FAIL.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox() as box:
            yield RingfenceSandbox(box)
