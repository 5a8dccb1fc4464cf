"""A deepagents agent whose files and commands are in a ringfence sandbox. The model is scripted.

python examples/deep_agent.py
"""

from typing import Self

from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from ringfence import Sandbox
from ringfence.integrations.deepagents import RingfenceSandbox


class Script(GenericFakeChatModel):
    """Stands in for a model: it says its `messages` in turn."""

    def bind_tools(self, *_: object, **__: object) -> Self:
        return self


def call(tool: str, **arguments: object) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": tool}])


def main() -> None:
    with Sandbox() as box:
        steps = [
            call("write_file", file_path=f"{box.cwd}/total.py", content="print(120 + 80 + 45)\n"),
            call("execute", command="python3 total.py"),
            AIMessage("Done."),
        ]
        # deepagents saves long results in `artifacts_root`, and its default, /, is read-only.
        backend = CompositeBackend(RingfenceSandbox(box), routes={}, artifacts_root="/tmp")
        agent = create_deep_agent(Script(messages=iter(steps)), backend=backend)
        state = agent.invoke({"messages": [("user", "Add up the open orders.")]})
    for message in state["messages"]:
        if message.type == "tool":
            print(f"{message.name}: {message.text.splitlines()[0]}")


if __name__ == "__main__":
    main()
