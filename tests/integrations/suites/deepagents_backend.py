"""What LangChain's standard tests leave out: a whole agent, the policy, and bad input."""

import asyncio
import runpy
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend

from ringfence import Policy, PolicyError, Sandbox
from ringfence.aio import AsyncSandbox
from ringfence.integrations.deepagents import RingfenceSandbox

EXAMPLE = runpy.run_path(Path(__file__).parents[3] / "examples" / "deep_agent.py")


def test_the_example_writes_a_program_and_runs_it(capsys):
    EXAMPLE["main"]()
    assert capsys.readouterr().out == "write_file: Updated file /workspace/total.py\nexecute: 245\n"


async def test_an_async_agent_finds_a_long_result_saved_in_the_sandbox():
    model = EXAMPLE["Script"](messages=iter([EXAMPLE["call"]("execute", command="seq 50000"), "."]))
    async with AsyncSandbox() as box:
        backend = CompositeBackend(RingfenceSandbox(box), routes={}, artifacts_root="/tmp")
        state = await create_deep_agent(model, backend=backend).ainvoke({"messages": ["Count."]})
        saved = "/tmp/large_tool_results/execute"
        assert saved in state["messages"][-2].text
        assert "\n25000\n" in await box.files.read_text(saved)


@pytest.mark.parametrize(("policy", "asked"), [(0.2, 30), (0.2, 0), (0.2, None), (None, 0.2)])
def test_a_model_can_shorten_the_timeout_and_never_lengthen_it(policy, asked):
    with Sandbox(timeout=policy) as box:
        response = RingfenceSandbox(box).execute("sleep 20", timeout=asked)
    assert response.exit_code == 124
    assert "ran for more than 200" in response.output


def test_long_output_keeps_its_ends_unless_the_policy_says_to_kill():
    with Sandbox(output=100) as box:
        response = RingfenceSandbox(box).execute("seq 9999; exit 3")
    assert (response.exit_code, response.truncated) == (3, True)
    assert response.output.startswith("1\n") and response.output.endswith("9999\n")
    with Sandbox(output=100, overflow="kill") as box:
        response = RingfenceSandbox(box).execute("seq 9999")
    assert response.exit_code != 0 and "raise `output`" in response.output


def test_a_refusal_is_output_for_the_model():
    with Sandbox(deny_patterns=["forbidden"]) as box:
        backend = RingfenceSandbox(box)
        assert backend.execute("echo out; echo err >&2").output == "out\nerr\n"
        for command, cause in (("echo forbidden", "deny_patterns"), ("echo \0", "NUL")):
            response = backend.execute(command)
            assert (response.exit_code, cause in response.output) == (126, True)


def test_each_file_fails_alone_and_the_host_is_out_of_reach(tmp_path):
    given, kept = tmp_path / "given", tmp_path / "kept"
    for path in (given, kept):
        path.write_text("canary")
    with Sandbox(read=[given], disk="1MiB") as box:
        backend = RingfenceSandbox(box)
        files = [(str(given), b""), ("/tmp/\0", b""), ("/tmp/big", bytes(2 << 20)), ("/tmp/a", b"")]
        refused, invalid, big, fine = (each.error for each in backend.upload_files(files))
        assert (refused, invalid, fine) == ("permission_denied", "invalid_path", None)
        assert "disk" in big
        found = [(r.content, r.error) for r in backend.download_files([str(kept), str(given)])]
    assert found == [(None, "file_not_found"), (b"canary", None)]


async def test_cancelling_a_command_ends_it():
    async with AsyncSandbox() as box:
        running = asyncio.create_task(
            RingfenceSandbox(box).aexecute("echo $$ > pid; exec sleep 30")
        )
        await box.run("until test -s pid; do sleep 0.01; done", timeout=20)
        running.cancel()
        assert (await box.run("while kill -0 $(cat pid); do sleep 0.01; done", timeout=20)).ok


def test_it_takes_a_sandbox_and_says_so():
    with pytest.raises(PolicyError, match="give a Sandbox"):
        RingfenceSandbox(Policy())
