"""An OpenAI Agents SDK agent whose shell and files are in a sandbox.

pip install openai-agents && python examples/openai_agent.py
"""

import asyncio

from agents import RunConfig, Runner, set_tracing_disabled
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.snapshot import NoopSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call

from ringfence.integrations.openai_agents import RingfenceSandboxClient

COMMANDS = ["sort -n orders.txt | tail -1", "sleep 20"]


async def main():
    set_tracing_disabled(True)
    calls = [
        [function_call("exec_command", {"cmd": command}, call_id=f"call{number}")]
        for number, command in enumerate(COMMANDS)
    ]
    agent = SandboxAgent(
        name="clerk",
        model=ScriptedModel([*calls, [assistant_message("The largest order is 120.")]]),
        default_manifest=Manifest(entries={"orders.txt": File(content=b"80\n120\n45\n")}),
    )
    sandbox = SandboxRunConfig(
        client=RingfenceSandboxClient(timeout=1), snapshot=NoopSnapshotSpec()
    )
    result = await Runner.run(
        agent, "Find the largest order.", run_config=RunConfig(sandbox=sandbox)
    )
    for item in result.new_items:
        if item.type == "tool_call_output_item":
            print(item.output.partition("Output:")[2].strip())
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
