"""What Inspect's self-check leaves out: whole evaluations, the policy, limits and interruption."""

import asyncio
import contextlib
import runpy
from pathlib import Path

import anyio
import pytest
from inspect_ai import Task, eval, util
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from ringfence import Policy, PolicyError, Secret
from ringfence.aio import AsyncSandbox
from ringfence.integrations.inspect import RingfenceSandboxEnvironment, sandbox_spec
from ringfence.sandbox import pool


@pytest.fixture
def evaluate(tmp_path):
    """Runs `work` as each sample's solver, and gives the log with what `work` returned."""

    def run(work, sandbox="ringfence", samples=1, **options):
        found = []

        @solver
        def working():
            async def solve(state, generate):
                found.append(await work(util.sandbox()))
                return state

            return solve

        dataset = [Sample("go") for _ in range(samples)]
        whole = Task(dataset, solver=working(), sandbox=sandbox)
        [log] = eval(whole, "mockllm/model", log_dir=str(tmp_path), display="none", **options)
        assert not pool._in_use, "a sample's sandbox was left open"
        return log, found

    return run


@contextlib.asynccontextmanager
async def environment(**fields):
    async with AsyncSandbox(**fields) as box:
        yield RingfenceSandboxEnvironment(box)


async def policy_of(sandbox):
    return sandbox.as_type(RingfenceSandboxEnvironment).box.policy


def test_the_example_scores_samples_with_files_and_a_setup_script(tmp_path, capsys):
    example = Path(__file__).parents[3] / "examples" / "inspect_eval.py"
    runpy.run_path(example)["main"](str(tmp_path))
    assert capsys.readouterr().out == "sample 1: 245\nsample 2: 5050\naccuracy: 1.0\n"


def test_a_policy_file_decides_what_a_sample_reads(tmp_path, evaluate):
    for name in ("given", "kept"):
        (tmp_path / name).write_text(name)
    (tmp_path / "policy.toml").write_text('read = ["given"]')

    async def work(sandbox):
        with pytest.raises(FileNotFoundError):
            await sandbox.read_file(f"{tmp_path}/kept")
        with pytest.raises(PermissionError):
            await sandbox.write_file(f"{tmp_path}/given", "changed")
        return await sandbox.read_file(f"{tmp_path}/given")

    assert evaluate(work, ("ringfence", f"{tmp_path}/policy.toml"))[1] == ["given"]


def test_a_policy_survives_the_log_without_its_secrets_values(evaluate, monkeypatch):
    secrets = {"TOKEN": Secret("example.com", "canary-value")}
    policy = Policy(memory="300MiB", timeout=None, allow_hosts=["example.com"], secrets=secrets)
    log, found = evaluate(policy_of, sandbox_spec(policy))
    assert found == [policy]
    logged = read_eval_log(log.location)
    assert "canary-value" not in logged.model_dump_json()
    monkeypatch.setenv("TOKEN", "another-value")
    [again] = evaluate(policy_of, logged.eval.sandbox)[1]
    assert again == policy.replace(secrets={"TOKEN": Secret("example.com")})
    assert again.named == policy.named


@pytest.mark.parametrize(
    ("config", "fix"), [(Policy(), "sandbox_spec"), ("missing.toml", "check the path")]
)
async def test_a_bad_config_fails_the_task_and_names_the_fix(config, fix):
    with pytest.raises(PolicyError, match=fix):
        await RingfenceSandboxEnvironment.task_init("task", config)


def test_samples_run_at_once_apart_and_within_the_operators_cap(evaluate, monkeypatch):
    monkeypatch.setenv("RINGFENCE_MAX_SANDBOXES", "2")
    pair = asyncio.Barrier(2)

    async def work(sandbox):
        await sandbox.exec(["sh", "-c", "echo mine >> note"])
        await asyncio.wait_for(pair.wait(), 30)
        return await sandbox.read_file("note")

    assert evaluate(work, samples=4, max_samples=4)[1] == ["mine\n"] * 4


def test_an_interrupted_sample_leaves_no_sandbox(evaluate):
    async def work(sandbox):
        await sandbox.exec(["sleep", "30"])

    log, found = evaluate(work, time_limit=1)
    assert (found, log.samples[0].limit.type) == ([], "time")


def test_the_tools_that_inspect_installs_work(evaluate):
    async def work(sandbox):
        await text_editor()(command="create", path="/tmp/note", file_text="hello")
        return await sandbox.exec_remote(["cat", "/tmp/note"], stream=False)

    log, found = evaluate(work)
    assert [result.stdout for result in found] == ["hello"], log.error


async def test_cancelling_a_command_ends_it_and_keeps_the_sandbox():
    async with environment() as sandbox:
        async with anyio.create_task_group() as group:
            group.start_soon(sandbox.exec, ["sh", "-c", "echo $$ > pid; exec sleep 30"])
            await sandbox.box.run("until test -s pid; do sleep 0.01; done", timeout=20)
            group.cancel_scope.cancel()
        gone = "while kill -0 $(cat pid); do sleep 0.01; done"
        assert (await sandbox.exec(["sh", "-c", gone], timeout=20)).success


async def test_inspect_cannot_raise_a_limit_that_the_policy_names():
    async with environment(timeout=0.5) as sandbox:
        with pytest.raises(util.SandboxTimeoutError, match=r"500 ?ms") as caught:
            await sandbox.exec(["sh", "-c", "sleep 20"], timeout=30)
        assert caught.value.reason == "command"
    async with environment(output=1024) as sandbox:
        with pytest.raises(util.OutputLimitExceededError, match=r"1 ?KiB"):
            await sandbox.exec(["head", "-c", "2000", "/dev/zero"])


@pytest.mark.timing
async def test_a_timeout_keeps_the_output_so_far():
    async with environment(timeout=0.5) as sandbox:
        with pytest.raises(util.SandboxTimeoutError) as caught:
            await sandbox.exec(["sh", "-c", "echo begun; sleep 20"], timeout=30)
        assert caught.value.truncated_output.startswith("begun\n")


async def test_each_stream_has_inspects_output_limit():
    async with environment() as sandbox:
        assert len((await sandbox.exec(["head", "-c", "2M", "/dev/zero"])).stdout) == 2 << 20
        with override_max_exec_output_size(1000):
            assert (await sandbox.exec(["sh", "-c", "printf %1000s; printf %1000s >&2"])).success
            for size in (1001, 100_000):
                with pytest.raises(util.OutputLimitExceededError) as caught:
                    await sandbox.exec(["printf", f"%{size}s"])
                assert caught.value.truncated_output.startswith(" " * 1000)


async def test_a_limit_or_a_rule_is_told_in_inspects_terms():
    async with environment(memory="64MiB", deny_patterns=["forbidden"]) as sandbox:
        result = await sandbox.exec(["python3", "-c", "b'x' * (200 << 20)"])
        assert (result.returncode, "raise `memory`" in result.stderr) == (137, True)
        with pytest.raises(PermissionError, match="forbidden"):
            await sandbox.exec(["echo", "forbidden"])
        with pytest.raises(ValueError, match="embedded null byte"):
            await sandbox.exec(["echo", "\0"])
    with pytest.raises(util.SandboxUnavailableError, match="closed"):
        await sandbox.exec(["true"])


async def test_only_the_sandboxs_own_user_can_be_named():
    async with environment() as sandbox:
        for flag in ("-u", "-un"):
            own = (await sandbox.exec(["id", flag])).stdout.strip()
            await sandbox.write_file("note", own, user=own)
            assert await sandbox.read_file("note", user=own) == own
        with pytest.raises(util.SandboxUserUnsupportedError):
            await sandbox.read_file("note", user="root")
        with pytest.raises(util.SandboxUserUnsupportedError):
            await sandbox.write_file("note", "", user="root")
