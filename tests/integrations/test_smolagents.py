import base64
import datetime
import decimal
import io
import os
import pickle
import runpy
import sys
import threading
from pathlib import Path

import pytest
from serving import require

from ringfence import Denied, PolicyError, SandboxError
from ringfence.guest.python import steps

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "smolagents_agent.py"


@pytest.fixture
def example(monkeypatch):
    require("smolagents")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def make(example):
    """An executor as an agent leaves it before the first step."""
    from smolagents import FinalAnswerTool

    made = []

    def make(*tools, **fields):
        made.append(executor := example["RingfenceExecutor"](**fields))
        executor.send_tools({tool.name: tool for tool in (FinalAnswerTool(), *tools)})
        return executor

    yield make
    for executor in made:
        executor.cleanup()


def forged(tree):
    """A step that sends its own final answer."""
    return f"import json\nclass A:\n def _repr_mimebundle_(self, **_): return {{{steps.ANSWER!r}: json.dumps([[{tree}], {{'dict': []}}])}}\ndisplay(A())"


def test_the_example_recovers_from_a_memory_kill(example, capsys):
    example["main"]()
    first, killed, restarted, third, answer = capsys.readouterr().out.splitlines()
    assert (first, third) == ("step 1: ok", "step 3: ok")
    assert "raise `memory`" in killed and "restarted" in restarted
    assert answer == "{'count': 3, 'total': 245}"


def test_a_managed_agent_runs_on_the_host_and_the_sandbox_ends_with_the_agent(example):
    from smolagents import CodeAgent, tool

    @tool
    def pid() -> int:
        """The process that this runs in."""
        return os.getpid()

    Scripted, events = example["Scripted"], []
    clerk = CodeAgent(
        [pid],
        Scripted(["final_answer(pid())"]),
        name="clerk",
        description="Knows.",
        verbosity_level=-1,
    )
    executor = example["RingfenceExecutor"](on_event=events.append)
    script = [
        "print('before'); clerk('x', max_steps=99)",
        "final_answer([clerk(task=question), 1])",
    ]
    with CodeAgent(
        [], Scripted(script), managed_agents=[clerk], executor=executor, verbosity_level=-1
    ) as agent:
        report, _ = agent.run("Ask.", additional_args={"question": "Which?"})
        box = executor.sandbox
    assert str(os.getpid()) in report
    failed = agent.memory.steps[1]
    assert (
        "clerk takes task, additional_args" in str(failed.error) and "before" in failed.observations
    )
    assert [event.data["name"] for event in events if event.kind == "tool"] == ["clerk", "clerk"]
    with pytest.raises(SandboxError, match="closed"):
        box.run("true")


@pytest.mark.timing
def test_state_outlasts_errors_and_timeouts_and_what_was_sent_outlasts_a_restart(make, example):
    from smolagents.local_python_executor import InterpreterError

    executor = make(example["orders"], timeout=1)
    executor.send_variables({"given": 1})
    step = executor("x = 41; print('hello'); x + given")
    assert (step.output, step.logs, step.is_final_answer) == ("42", "hello\n", False)
    for code, said in [
        ("1 / 0", "ZeroDivisionError"),
        ("import time; time.sleep(20)", "raise `timeout`"),
        ("orders('lost')", "KeyError"),
    ]:
        with pytest.raises(InterpreterError, match=said):
            executor(code)
    assert executor("x").output == "41"
    with pytest.raises(InterpreterError, match="restarted"):
        executor("raise SystemExit")
    assert executor("final_answer((given, orders('shipped'), 'x' in globals()))").output == (
        1,
        [300],
        False,
    )


def test_final_answer_ends_the_step_and_keeps_its_value(make):
    value = [
        None,
        True,
        2**80,
        0.5,
        float("inf"),
        "é\n'",
        b"\xff",
        (1,),
        {2},
        {(1, 2): {"pickle": "x"}},
        1j,
    ]
    value += [decimal.Decimal("1.10"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)]
    executor = make()
    executor.send_variables({"value": value})
    step = executor("try: final_answer(answer=value)\nexcept Exception: pass\nprint('after')")
    assert (repr(step.output), step.logs, step.is_final_answer) == (repr(value), "", True)
    code = "import array, dataclasses, pathlib\n@dataclasses.dataclass\nclass P: x: int\nfinal_answer([P(1), array.array('i', [2]), pathlib.Path('a')])"
    assert executor(code).output == [{"x": 1}, [2], "a"]


def test_pictures_cross_both_ways_within_a_limit(make):
    from PIL import Image
    from smolagents.agent_types import AgentImage
    from smolagents.local_python_executor import InterpreterError

    executor = make()
    executor.send_variables({"picture": AgentImage(Image.new("RGB", (4, 2), "red"))})
    for code in ("picture.resize((2, 1))", "final_answer(picture.resize((2, 1)))"):
        shown = executor(code).output
        assert (shown.size, shown.getpixel((0, 0))) == ((2, 1), (255, 0, 0))
    Image.new("1", (6000, 6000)).save(large := io.BytesIO(), "PNG")
    with pytest.raises(InterpreterError, match="pixels"):
        executor(forged(steps.binary("png", large.getvalue())))


def test_no_pickle_comes_out(make, tmp_path):
    class Canary:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "canary"),)

    executor = make()
    assert executor(forged({"bytes": "eA=="})).output == b"x"
    with pytest.raises(ValueError, match="'pickle' is not a kind"):
        executor(forged({"pickle": base64.b64encode(pickle.dumps(Canary())).decode()}))
    assert not (tmp_path / "canary").exists()


def test_keys_chosen_to_collide_are_refused():
    assert len(steps.decode({"set": list(range(1000))}, {})) == 1000
    with pytest.raises(ValueError, match="same hash"):
        steps.decode({"set": [n * sys.hash_info.modulus for n in range(1000)]}, {})


def test_each_run_has_only_the_tools_that_were_last_sent(make, example):
    executor = make()
    executor.send_tools({"orders": example["orders"]})
    assert executor("orders({'status': 'shipped'})").output == "[300]"
    executor.send_tools({})
    with pytest.raises(Exception, match="no tool called orders"):
        executor("orders('shipped')")


def test_the_policys_rules_hold_for_steps(make, example):
    executor = make(example["orders"], allow_imports=["math"], tools="read_only")
    with pytest.raises(Denied, match="allow_imports"):
        executor("import os")
    with pytest.raises(Exception, match="not granted"):
        executor("orders('open')")
    assert executor("import math; final_answer(math.floor(1.5))").output == 1
    with pytest.raises(PolicyError, match="restricted"):
        make(restricted=True)


def test_a_variable_that_cant_cross_is_named(make):
    executor = make()
    with pytest.raises(Exception, match="lock can't be copied"):
        executor.send_variables({"lock": threading.Lock()})
    with pytest.raises(Exception, match="'ours' can't be loaded"):
        executor.send_variables({"ours": require})
    assert executor("final_answer(1)").output == 1


def test_a_missing_framework_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "smolagents.agent_types", None)
    with pytest.raises(ImportError, match=r"pip install .*smolagents"):
        runpy.run_path(str(Path(steps.__file__).parents[2] / "integrations/smolagents.py"))
