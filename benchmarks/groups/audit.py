"""The fastest runs with an audit log, against the same runs with none."""

import tempfile
from collections.abc import Iterator

import ringfence
from benchmarks.timing import Contenders, Row, paced, sustained
from ringfence import Policy, Sandbox


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        audited, plain = Policy(audit=f"{folder}/audit.jsonl"), Policy()
        yield from _compare(
            'run_code("print(1)")',
            {
                "audited": lambda: ringfence.run_code("print(1)", audited).check(),
                "not audited": lambda: ringfence.run_code("print(1)", plain).check(),
            },
        )
        with Sandbox(audited) as first, Sandbox(plain) as second:
            yield from _compare(
                'shell("echo 1")',
                {
                    "audited": lambda: first.shell("echo 1").check(),
                    "not audited": lambda: second.shell("echo 1").check(),
                },
            )


def _compare(title: str, contenders: Contenders) -> Iterator[Row]:
    for call in contenders.values():
        call()
    # Many short turns, since the difference is small beside the drift of a busy machine.
    turns = sustained(contenders, rounds=10, seconds=0.2, lead_in=0.1)
    yield Row(f"{title}, sustained", turns, target=1.1)
    yield Row(f"{title}, paced", paced(contenders), target=1.1)
