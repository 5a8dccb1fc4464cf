"""An agent loop behind a gate: a tool is used, refused and approved, and all of it is logged.

python examples/agent_loop.py LOG && ringfence audit verify LOG
"""

import sys
from typing import Any

from ringfence import Denied, Gate, Sandbox
from ringfence.events import Request
from ringfence.gate import mail_to

ORDERS = {"open": [120, 80, 45], "shipped": [300]}
SUM = "from ringfence_tools import orders; sum(orders('open'))"

Message = dict[str, Any]


def model(messages: list[Message], tools: list[Message]) -> Message | None:
    """Stands in for a model API: it gives the next tool call, or None when it is done."""
    replies = [message["content"] for message in messages if message["role"] == "tool"]
    if not replies:
        return {"name": "python", "input": {"code": SUM}}
    if replies[-1] == "sent":
        return None
    # The first address is wrong, as a prompt injection would make it.
    to = "sales@example.com" if "example.com" in replies[-1] else "someone@example.org"
    return {"name": "send_mail", "input": {"to": to, "body": f"Open orders: {replies[0]}"}}


def approve(request: Request) -> bool:
    """Stands in for a person."""
    print(f"approved {request}")
    return True


def main(log: str) -> None:
    gate = Gate(approve, audit=log)

    @gate.tool(read_only=True, rate="10/minute")
    def orders(status: str) -> list[int]:
        """The value of each order that has this status."""
        return ORDERS[status]

    @gate.tool(check=mail_to("example.com"), approval=True)
    def send_mail(to: str, body: str) -> str:
        """Send a message to a colleague."""
        return "sent"

    @gate.tool(timeout=None)  # The sandbox has its own.
    def python(code: str) -> str:
        """Run Python in a sandbox, where `ringfence_tools` has `orders`."""
        result = box.run_cell(code)
        return result.stdout + (result.value or "") if result.ok else result.message

    grant = gate.grant(["orders", "send_mail", "python"], expires="5m", uses=20)
    tools = gate.schemas("anthropic", grant)
    messages: list[Message] = [{"role": "user", "content": "Mail sales the total of open orders."}]

    # The model's code can read orders, but can't send mail.
    with Sandbox(grant=grant.narrow(["orders"]), audit=log) as box:
        while call := model(messages, tools):
            try:
                reply = gate.call(grant.token, call["name"], call["input"])
            except Denied as refusal:
                reply = str(refusal)  # It is written for the model to act on.
            print(f"{call['name']}: {reply}")
            messages += [{"role": "assistant", "content": call}, {"role": "tool", "content": reply}]
    grant.revoke()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
