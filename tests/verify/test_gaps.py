"""Keeps docs/backends.md true to tests/cases/gaps.toml. Run this file to rewrite that part of it."""

import re
import runpy
from pathlib import Path

from ringfence.verify.table import PROBES

TESTS = Path(__file__).parents[1]
PAGE = TESTS.parent / "docs" / "backends.md"
GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end generated -->)")
MATRIX = runpy.run_path(str(TESTS / "matrix.py"))  # As a script, this file can't import it.
GAPS, BACKENDS = MATRIX["GAPS"], MATRIX["LINUX"] + MATRIX["ENGINES"] + ("wasm", *MATRIX["SERVED"])
NUMBERED = list(enumerate(GAPS, 1))

SUITES = {
    "Ordinary programs": ["sandbox/test_ordinary.py", "sandbox/test_cpython.py"],
    "Limits": ["sandbox/test_limits.py"],
    "Shell and interpreter": ["sandbox/test_shell.py", "sandbox/test_interpreter.py"],
    "Changes and snapshots": ["changes/", "sandbox/test_snapshots.py"],
    "The rest of `Sandbox`": ["sandbox/"],
    "Files and privilege": ["backends/", "verify/"],
    "Network": ["network/"],
}
NEED_A_WALL = ("Files and privilege", "Network")


def suite_of(test):
    return next(name for name, starts in SUITES.items() if test.startswith(tuple(starts)))


def row(*cells):
    return f"| {' | '.join(cells)} |"


def heading(*first):
    names = [*first, *(f"`{name}`" for name in BACKENDS)]
    return [row(*names), "|" + "---|" * len(names)]


def probe_cell(name, backend):
    found = [
        (n, g) for n, g in NUMBERED if backend in g["backends"] and name in g.get("probes", ())
    ]
    if not found:
        return "yes"
    number, gap = min(found, key=lambda pair: "caller" in pair[1])
    if caller := gap.get("caller"):
        return f"not for {'root' if caller == 'root' else 'a user'} ({number})"
    if gap.get("absent"):
        return f"nothing to try ({number})"
    if gap.get("varies"):
        return f"not always ({number})"
    return f"{'**no**' if gap['outcome'] == 'failed' else 'refused'} ({number})"


def suite_cell(suite, backend):
    if backend in MATRIX["UNCONFINED"] and suite in NEED_A_WALL:
        return "not run"
    numbers = [
        str(number)
        for number, gap in NUMBERED
        if backend in gap["backends"] and suite in map(suite_of, gap.get("tests", ()))
    ]
    if backend == "wasm":
        if suite not in map(suite_of, MATRIX["ON_WASM"]):
            return "not run"
        return f"a few, but ({', '.join(numbers)})" if numbers else "a few"
    if backend in MATRIX["SERVED"]:
        return f"a sample, but ({', '.join(numbers)})" if numbers else "a sample"
    return f"all but ({', '.join(numbers)})" if numbers else "all"


def note(number, gap):
    names = ", ".join(f"`{name}`" for name in gap["backends"])
    who = {"root": ", for a root caller", "user": ", for an ordinary user"}.get(
        gap.get("caller"), ""
    )
    cases = ", ".join(f"`{test.partition('::test_')[2]}`" for test in gap.get("tests", ()))
    return f"{number}. {names}{who}: {gap['reason']}" + f"\n    Cases: {cases}." * bool(cases)


def tables():
    lines = ["", "### Probes that hold", "", *heading("A program can't", "Probe")]
    for probe in PROBES:
        cells = (probe_cell(probe.name, backend) for backend in BACKENDS)
        lines.append(row(probe.tries, f"`{probe.name}`", *cells))
    lines += ["", "### Shared tests that pass", "", *heading("Tests")]
    lines += [row(suite, *(suite_cell(suite, backend) for backend in BACKENDS)) for suite in SUITES]
    return "\n".join([*lines, "", "### Gaps", "", *(note(*each) for each in NUMBERED), "", ""])


def test_the_page_is_current():
    assert GENERATED.search(PAGE.read_text())[0] == tables(), f"run: python {__file__}"


def test_the_lists_name_what_exists():
    for gap in GAPS:
        assert set(gap["backends"]) <= set(BACKENDS)
        assert set(gap.get("probes", ())) <= {probe.name for probe in PROBES}
    for test in [*MATRIX["ON_WASM"], *(test for gap in GAPS for test in gap.get("tests", ()))]:
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name}(" in (TESTS / file).read_text(), test


def test_native_has_no_gap_and_landlock_none_in_an_ordinary_case_or_a_limit():
    for gap in GAPS:
        assert "native" not in gap["backends"]
        if "landlock" in gap["backends"]:
            for name in (*gap.get("tests", ()), *gap.get("probes", ())):
                assert not re.search(r"test_ordinary\.py|test_limits\.py|^limits\.", name)


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(lambda _: tables(), PAGE.read_text()))
