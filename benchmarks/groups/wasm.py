"""A fresh run on `wasm`, against an unsandboxed Python and against pydantic-monty."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import ringfence
from benchmarks.peers import bare_python
from benchmarks.timing import Row, Skipped, paced, sustained

CODE = "print(1)"


def rows() -> Iterator[Row]:
    policy = ringfence.Policy(isolation="wasm")
    ours = {"ringfence": lambda: ringfence.run_code(CODE, policy).check()}
    try:
        ours["ringfence"]()  # Builds Python if need be, and starts the workers.
    except ringfence.Unavailable as error:
        raise Skipped(str(error)) from None
    contenders = ours | {"unsandboxed": lambda: bare_python(CODE)}
    yield Row(f'wasm: run_code("{CODE}"), sustained', sustained(contenders), target=1.0)
    yield Row(f'wasm: run_code("{CODE}"), paced', paced(contenders), target=1.0)
    with contextlib.ExitStack() as stack:
        try:
            theirs = _monty(stack)
            theirs()
        except Exception as error:
            print(f"pydantic-monty is left out: {error}", file=sys.stderr)
            return
        # It runs a subset of Python and has no files of its own, so this has no target.
        contenders = ours | {"pydantic-monty": theirs}
        yield Row("wasm: against monty, sustained", sustained(contenders), target=None)
        yield Row("wasm: against monty, paced", paced(contenders), target=None)


def _monty(stack: contextlib.ExitStack) -> Callable[[], None]:
    """A fresh session from a warm pool, under the limits that ringfence has by default."""
    import pydantic_monty

    pool = stack.enter_context(pydantic_monty.Monty())
    limits = pydantic_monty.ResourceLimits(max_feed_duration_secs=60, max_memory=256 << 20)

    def call() -> None:
        with pool.checkout(limits=limits) as session:
            session.feed_run(CODE, print_callback=pydantic_monty.CollectString())

    return call
