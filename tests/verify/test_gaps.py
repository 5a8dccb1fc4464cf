"""Keeps docs/reference/backends.md true to the back ends, the probes and tests/cases/gaps*.toml.

Run this file to rewrite those parts of it.
"""

import re
import sys
from itertools import groupby
from pathlib import Path

from ringfence.backends import selection
from ringfence.verify import admission
from ringfence.verify.table import PROBES

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS))  # For when this file runs as a script.

import matrix  # noqa: E402
from gaps import GAPS, listed_probes, listed_tests  # noqa: E402

PAGE = TESTS.parent / "docs/reference/backends.md"
GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n)(?:(?!<!-- end generated -->).)*")
BACKENDS = (*matrix.LINUX, *matrix.ENGINES, "wasm", *matrix.SERVED)
NUMBERED = list(enumerate(GAPS, 1))
GROUPS = {name: list(some) for name, some in groupby(PROBES, lambda p: p.name.partition(".")[0])}

# Each back end's section of the manual, and what it needs.
ABOUT = {
    "native": ("host.md#native", "Linux 5.12 with user namespaces"),
    "bubblewrap": ("host.md#bubblewrap", "Linux 5.12 with `bwrap`"),
    "landlock": ("host.md#landlock", "Linux 5.19 with Landlock; no namespace, root or cgroup"),
    "seatbelt": ("host.md#seatbelt", "macOS"),
    "firejail": ("host.md#firejail", "Linux 5.12 with `firejail`"),
    "docker": ("engines.md#docker-and-podman", "An engine, and the `docker` extra"),
    "podman": ("engines.md#docker-and-podman", "Podman's API service, and the `docker` extra"),
    "gvisor": ("engines.md#gvisor", "What `native` needs, and `runsc`"),
    "qemu": ("engines.md#qemu", "What `native` needs, QEMU, a kernel, and the `vm` extra"),
    "firecracker": ("engines.md#firecracker", "Linux with KVM, `firecracker`, and a kernel"),
    "e2b": ("engines.md#e2b", "A key for E2B, and the `e2b` extra"),
    "wasm": ("wasm.md", "The `wasm` extra. It runs only Python and WASI commands."),
    "basic": ("host.md#basic", "Nothing. It has limits, but **no confinement**."),
    "none": ("host.md#none", "Nothing. It is **for trusted code**."),
}

SUITES = {
    "Ordinary programs": ["sandbox/test_ordinary.py", "sandbox/test_cpython.py"],
    "Limits": ["sandbox/test_limits.py"],
    "Shell and interpreter": ["sandbox/test_shell.py", "sandbox/test_interpreter.py"],
    "Changes and snapshots": ["workspace/", "sandbox/test_snapshots.py"],
    "The rest of `Sandbox`": ["sandbox/"],
    "Files and privilege": ["backends/", "verify/"],
    "Network": ["network/"],
}
NEED_CONFINEMENT = ("Files and privilege", "Network")


def suite_of(test):
    return next(name for name, starts in SUITES.items() if test.startswith(tuple(starts)))


def row(*cells):
    return f"| {' | '.join(cells)} |"


def table(names, rows):
    return ["", row(*names), "|" + "---|" * len(names), *(row(*cells) for cells in rows), ""]


def when_chosen(backend):
    if backend in selection.AUTOMATIC:
        return f"By `auto`, as choice {selection.AUTOMATIC.index(backend) + 1}"
    if backend in selection.VIRTUAL:
        return f'By `isolation="vm"`, as choice {selection.VIRTUAL.index(backend) + 1}'
    return 'By `isolation="wasm"`' if backend == "wasm" else "Only by name"


def overview():
    rows = [
        (
            f"[`{name}`](backends-{page})",
            f"`{selection.load(name).level}`",
            when_chosen(name),
            needs,
        )
        for name, (page, needs) in ABOUT.items()
    ]
    return "\n".join([*table(("Back end", "Level", "Chosen", "Needs"), rows), ""])


def verdict(gap):
    if gap.get("absent"):
        return "have nothing to try"
    if "timing" in gap:
        return "can fail"
    if gap["outcome"] == "failed":
        return "**fail**"
    return "don't apply" if "caller" in gap else "are refused"


def probe_cell(probes, backend):
    names = {probe.name for probe in probes}
    if backend not in BACKENDS:
        usable = [p for p in probes if not p.alone and not (p.linux_only and backend == "seatbelt")]
        tried = sum(
            probe.name.startswith(admission.CONFINEMENT + admission.LIMITS) for probe in usable
        )
        return f"{tried} of {len(names)}, at first use" if tried else "not run"
    gaps = {n: names & set(listed_probes(g)) for n, g in NUMBERED if backend in g["backends"]}
    if not (missed := set().union(*gaps.values())):
        return "all"
    numbers = ", ".join(str(number) for number, some in gaps.items() if some)
    return f"{len(names - missed)} of {len(names)} ({numbers})"


def suite_cell(suite, backend):
    if backend not in BACKENDS or (backend in matrix.UNCONFINED and suite in NEED_CONFINEMENT):
        return "not run"
    numbers = [
        str(number)
        for number, gap in NUMBERED
        if backend in gap["backends"] and suite in map(suite_of, listed_tests(gap))
    ]
    if backend == "wasm":
        if suite not in map(suite_of, matrix.ON_WASM):
            return "not run"
        return f"a few, but ({', '.join(numbers)})" if numbers else "a few"
    return f"all but ({', '.join(numbers)})" if numbers else "all"


def note(number, gap):
    names = ", ".join(f"`{name}`" for name in gap["backends"])
    who = {"root": ", for a root caller", "user": ", for an ordinary user"}.get(
        gap.get("caller"), ""
    )
    line = f"{number}. {names}{who}: {gap['reason']}"
    if probes := ", ".join(f"`{name}`" for name in listed_probes(gap)):
        line += f"\n    Probes that {verdict(gap)}: {probes}."
    return line


def outcomes():
    lines = ["", "### Probes"]
    lines += table(("Probe", "Tries to"), ((f"`{probe.name}`", probe.tries) for probe in PROBES))
    lines += ["This many of each group always pass. The numbers in brackets are gaps."]
    lines += table(
        ("Back end", *(f"`{name}`" for name in GROUPS)),
        ((f"`{name}`", *(probe_cell(some, name) for some in GROUPS.values())) for name in ABOUT),
    )
    lines += ["### Shared tests"]
    lines += table(
        ("Back end", *SUITES),
        ((f"`{name}`", *(suite_cell(suite, name) for suite in SUITES)) for name in ABOUT),
    )
    lines += ["### Known gaps", ""]
    lines += ['"Refused" means that nothing runs under a policy that asks for it. The tests behind']
    lines += ["each gap are named in `tests/cases/gaps*.toml`.", ""]
    return "\n".join([*lines, *(note(*each) for each in NUMBERED), "", ""])


def test_the_page_is_current():
    assert GENERATED.findall(PAGE.read_text()) == [overview(), outcomes()], (
        f"run: python {__file__}"
    )


def test_the_page_has_every_back_end():
    assert set(ABOUT) == set(selection.names())


def test_the_lists_name_what_exists():
    for gap in GAPS:
        assert set(gap["backends"]) <= set(BACKENDS)
        assert set(listed_probes(gap)) <= {probe.name for probe in PROBES}
    tests = [*matrix.ON_WASM, *(test for gap in GAPS for test in listed_tests(gap))]
    for test in [*tests, *(test for entry in matrix.ESSENTIAL for test in entry["tests"])]:
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name}{'(' if name else ''}" in (TESTS / file).read_text(), test


def test_each_gap_says_exactly_how_its_tests_end():
    keys = {"backends", "caller", "reason", "probes", "outcome", "absent", "if_root_is_kept"}
    keys |= {"refusal", "refused", "refuses_any_test", "fails", "timing"}
    for gap in GAPS:
        assert set(gap) <= keys
        assert ("refusal" in gap) == ("refused" in gap)
        patterns = [gap["refusal"]] if "refusal" in gap else []
        for failure in gap.get("fails", {}).values():
            exception, _, pattern = failure.partition(": ")
            assert exception.isidentifier(), failure
            patterns.append(pattern)
        assert not any(re.search(pattern, "anything") for pattern in patterns), gap


def test_native_has_no_gap_and_landlock_none_in_an_ordinary_case_or_a_limit():
    for gap in GAPS:
        assert "native" not in gap["backends"]
        if "landlock" in gap["backends"]:
            for name in (*listed_tests(gap), *listed_probes(gap)):
                assert not re.search(r"test_ordinary\.py|test_limits\.py|^limits\.", name)


if __name__ == "__main__":
    parts = iter([overview(), outcomes()])
    PAGE.write_text(GENERATED.sub(lambda _: next(parts), PAGE.read_text()))
