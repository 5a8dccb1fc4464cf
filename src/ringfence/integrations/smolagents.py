"""smolagents: `CodeAgent(..., executor=RingfenceExecutor())`."""

from __future__ import annotations

import inspect
import io
import json
import pickle
from typing import Any

from ringfence.errors import PolicyError
from ringfence.gate import Gate
from ringfence.guest.python import steps
from ringfence.integrations import _explained, _needs
from ringfence.policy import Policy, resolve
from ringfence.result import Result
from ringfence.sandbox.approver import Approve
from ringfence.sandbox.session import OnEvent
from ringfence.sandbox.sync import Sandbox

with _needs("smolagents"):
    from PIL import Image
    from smolagents.agent_types import AgentImage
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
    from smolagents.utils import truncate_content

__all__ = ["RingfenceExecutor"]

_MAX_PIXELS = 32_000_000  # of all the pictures in one value
_MAX_LOGS = 50_000  # characters, as in smolagents' own executor
_MAX_RESULT = "16MiB"
_RESTARTED = "The interpreter was restarted: what earlier steps defined is lost, but files remain."


class RingfenceExecutor(PythonExecutor):  # type: ignore[misc]
    """Runs an agent's steps in one sandbox. Its tools and managed agents stay on the host."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        on_event: OnEvent | None = None,
        approve: Approve | None = None,
        **fields: object,
    ) -> None:
        policy = resolve(policy, fields)
        if policy.restricted:
            raise PolicyError("restricted: it would refuse the executor's own code; turn it off")
        # The gate holds only what the agent was given, and giving it a tool approves that tool.
        self._policy = policy.replace(tools="all") if policy.tools == "approved" else policy
        self._on_event, self._approve = on_event, approve
        self._gate = Gate()
        # The answer is sent as a display, so `tools` can't block it.
        self._gated = {"final_answer"}
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        self._box: Sandbox | None = None
        self._installed = False
        self.state = {"_print_outputs": ""}  # where the agent finds the logs of a failed step

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox, for its files and changes. It opens at first use."""
        if self._box is None:
            self._box = Sandbox(
                self._policy,
                on_event=self._on_event,
                approve=self._approve,
                grant=self._gate.grant(),
            )
        return self._box

    def send_tools(self, tools: dict[str, Any]) -> None:
        for name in tools.keys() - self._gated:
            self._register(name)
        self._tools = dict(tools)
        self._install({})

    def send_variables(self, variables: dict[str, Any]) -> None:
        encoded = {name: _inward(value, name) for name, value in variables.items()}
        self._install(encoded)
        self._variables |= encoded

    def __call__(self, code_action: str) -> CodeOutput:
        self.state["_print_outputs"] = ""
        if not self._installed:
            self._install({})
        result = self.sandbox.run_cell(code_action)
        self._installed = not result.restarted
        logs = truncate_content(result.stdout + result.stderr, _MAX_LOGS)
        self.state["_print_outputs"] = logs
        for shown in result.displays:
            if steps.ANSWER in shown:
                answer = self._use("final_answer", json.loads(shown[steps.ANSWER]))
                return CodeOutput(answer, logs, is_final_answer=True)
        if not result.ok or result.restarted:
            raise InterpreterError(_failure(result))
        plots = [shown["image/png"] for shown in result.displays if "image/png" in shown]
        output = _Pictures().open(plots[-1]) if plots else result.value
        return CodeOutput(output, logs, is_final_answer=False)

    def cleanup(self) -> None:
        """End the sandbox. The agent calls this as its `with` block ends."""
        box, self._box, self._installed = self._box, None, False
        if box:
            box.close()

    def _register(self, name: str) -> None:
        # The step's timeout bounds the wait, and a managed agent can take minutes.
        @self._gate.tool(name=name, timeout=None, max_result=_MAX_RESULT)
        def call(arguments: Any) -> Any:
            return _inward(self._use(name, arguments), f"the result of {name}")

        self._gated.add(name)

    def _use(self, name: str, arguments: Any) -> Any:
        if (tool := self._tools.get(name)) is None:
            raise InterpreterError(f"the agent has no tool called {name}")
        args, kwargs = steps.decode(arguments, {"png": _Pictures().open})
        return tool(**_inputs(name, list(tool.inputs), args, kwargs))

    def _install(self, variables: dict[str, Any]) -> None:
        if not self._installed:
            variables = self._variables | variables
        order = json.dumps([list(self._tools), variables])
        source = f"{inspect.getsource(steps)}\ninstall({order!r})"
        # With its own `__file__` the code counts as a library, which `allow_imports` skips.
        scope = {"__name__": "ringfence_steps", "__file__": "/.ringfence/steps.py"}
        result = self.sandbox.run_cell(f"exec({source!r}, {scope!r})")
        self._installed = result.ok
        if not result.ok:
            problem = result.error.message if result.error else result.message
            raise InterpreterError(f"can't set up the sandbox: {problem}")


class _Pictures:
    """Opens the PNGs of one value, each of which may unpack to far more than its size."""

    def __init__(self) -> None:
        self._room = _MAX_PIXELS

    def open(self, data: bytes) -> Image.Image:
        picture = Image.open(io.BytesIO(data), formats=["PNG"])
        self._room -= picture.width * picture.height
        if self._room < 0:
            raise InterpreterError(f"pictures may have {_MAX_PIXELS:,} pixels; make them smaller")
        return picture.copy()


def _inputs(name: str, declared: list[str], args: Any, kwargs: Any) -> dict[str, Any]:
    """Bind a call's arguments. Undeclared keywords are refused, as they are not for the model."""
    only = args[0] if len(args) == 1 and not kwargs else None
    if isinstance(only, dict) and only and only.keys() <= set(declared):
        return only  # as smolagents has it
    inputs = dict(zip(declared, args, strict=False), **kwargs)
    if len(inputs) != len(args) + len(kwargs) or not inputs.keys() <= set(declared):
        raise TypeError(f"{name} takes {', '.join(declared) or 'no arguments'}")
    return inputs


def _inward(value: object, label: str) -> Any:
    """Encode a value for the sandbox. Pickle is safe here, since only the sandbox loads it."""

    def pickled(thing: Any) -> Any:
        # Pickling an `AgentImage` would make the sandbox import smolagents.
        raw = thing.to_raw() if isinstance(thing, AgentImage) else thing
        try:
            return steps.binary("pickle", pickle.dumps(raw, protocol=4))
        except Exception as error:
            raise InterpreterError(f"{label} can't be copied into the sandbox: {error}") from error

    return steps.encode(value, pickled)


def _failure(result: Result) -> str:
    ending = result.error.traceback if result.error else result.message
    text = truncate_content(ending) if result.reason == "exited" else ""
    return _explained(text, result) + (_RESTARTED if result.restarted else "")
