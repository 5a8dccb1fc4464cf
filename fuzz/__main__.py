"""Run one target under atheris (pip install ".[fuzz]").

An input that breaks it is saved in fuzz/findings. Commit it with the fix: the tests replay it.
"""

import argparse
import sys
from pathlib import Path

import fuzz


def main() -> None:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=fuzz.TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    arguments = parser.parse_args()
    try:
        import atheris
    except ImportError:
        sys.exit('atheris is missing; run: pip install ".[fuzz]"')
    with atheris.instrument_imports(include=["ringfence"]):
        target = fuzz.load(arguments.target)
        inputs = fuzz.inputs(arguments.target)
        for data in inputs:  # Much of ringfence is imported only when it is used.
            target.check(data)
    # libFuzzer ends the process itself, so the corpus stays, and the next run goes on from it.
    corpus = Path(".fuzz", arguments.target)
    corpus.mkdir(parents=True, exist_ok=True)
    (corpus.parent / ".gitignore").write_text("*\n")
    for number, data in enumerate(inputs):
        (corpus / f"seed-{number}").write_bytes(data)
    fuzz.FINDINGS.mkdir(exist_ok=True)
    flags = {
        "max_total_time": arguments.seconds,
        "artifact_prefix": f"{fuzz.FINDINGS}/{arguments.target}-",
        "timeout": 10,
        "rss_limit_mb": 1024,
        "verbosity": 0,
        "print_final_stats": 1,
    }
    options = [f"-{name}={value}" for name, value in flags.items()]
    atheris.Setup(["fuzz", *options, str(corpus)], target.check)
    atheris.Fuzz()


main()
