"""An Inspect AI evaluation whose samples each get a ringfence sandbox. The model is scripted.

python examples/inspect_eval.py LOG_FOLDER
"""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def script(messages: list[ChatMessage], *_: object) -> ModelOutput:
    """Stands in for a model: it runs one command, then answers with what that printed."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("script", messages[-1].text.strip())
    else:
        command = "awk '{ total += $1 } END { print total }' orders.txt"
        output = ModelOutput.for_tool_call("script", "bash", {"command": command})
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer to count.
    return output


def main(log_folder: str) -> None:
    question = "What is the total of orders.txt?"
    task = Task(
        dataset=[
            Sample(question, target="245", files={"orders.txt": "120\n80\n45\n"}),
            Sample(question, target="5050", setup="seq 100 > orders.txt"),
        ],
        solver=[use_tools(bash(timeout=10)), generate()],
        scorer=match(),
        sandbox="ringfence",  # The one line that differs from sandbox="docker".
    )
    model = get_model("mockllm/script", custom_outputs=script)
    [log] = eval(task, model, log_dir=log_folder, display="none")
    for sample in log.samples or ():
        print(f"sample {sample.id}: {sample.output.completion}")
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)


if __name__ == "__main__":
    main(sys.argv[1])
