"""A smolagents agent whose code runs in a sandbox, while its tool stays on the host.

pip install smolagents && python examples/smolagents_agent.py
"""

from smolagents import ChatMessage, CodeAgent, LogLevel, Model, tool

from ringfence.integrations.smolagents import RingfenceExecutor

ORDERS = {"open": [120, 80, 45], "shipped": [300]}
STEPS = [
    "amounts = orders('open')",
    "hoard = bytearray(512 << 20)",
    "amounts = orders('open')\nfinal_answer({'count': len(amounts), 'total': sum(amounts)})",
]


@tool
def orders(status: str) -> list:
    """The amounts of the orders with a status.

    Args:
        status: "open" or "shipped".
    """
    return ORDERS[status]


class Scripted(Model):
    """Stands in for a model API."""

    def __init__(self, steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>{next(self.steps)}</code>")


def main():
    executor = RingfenceExecutor(memory="128MiB")
    with CodeAgent(
        [orders], Scripted(STEPS), executor=executor, verbosity_level=LogLevel.OFF
    ) as agent:
        answer = agent.run("What are the open orders worth?")
    for step in agent.memory.steps[1:]:
        print(f"step {step.step_number}: {step.error or 'ok'}")
    print(answer)


if __name__ == "__main__":
    main()
