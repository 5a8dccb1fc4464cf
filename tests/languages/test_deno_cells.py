"""Cells of JavaScript and TypeScript share one persistent Deno process."""

import functools

import pytest
from leftovers import require

import ringfence

once = pytest.mark.once


@pytest.fixture
def box(backend):
    require("deno")
    with ringfence.Sandbox() as box:
        yield box


@pytest.fixture
def cell(box):
    return functools.partial(box.run_cell, language="js")


def test_each_language_keeps_its_state_beside_the_others(box, cell):
    cell("let a = 1; const b = await 2; class C { c = 3 }; function f() { return a + b }").check()
    box.run_cell("a = 'python'")
    box.run_cell("a=bash", language="bash")
    assert cell("const n: number = f() + new C().c; n", language="ts").value == "6"
    assert cell("{ n }").value == "{ n: 6 }"
    assert box.run_cell("a").value == "'python'"
    assert box.run_cell("echo $a", language="bash").stdout == "bash\n"
    assert box.run_code("echo ${a:-new}", language="bash").stdout == "new\n"


@once
def test_a_name_can_be_declared_again_in_any_way(cell):
    cell("let a = 1; const b = 1; function f() {}; class C {}")
    again = cell("console.log('once'); const a = 2; let b = 3; const f = 4; class C {}; a + b + f")
    assert (again.value, again.stdout) == ("9", "once\n")
    last = cell("const was = a(); function a() { return 5 }\nclass f {}\n; [was, a.name, f.name]")
    assert last.value == '[ 5, "a", "f" ]'


@once
def test_imports_last_and_text_that_looks_like_one_is_left_alone(box, cell):
    box.files.write("own.ts", "export default 1; export const two: number = 2")
    code = """import one, {
          two as deux, // import no from "comment"
        } from "./own.ts"
        import * as path from "path"; import { type Stats } from "node:fs";
        export const text: string = `\nimport a from "b"; import("c")`"""
    cell(code, language="ts").check()
    shown = cell("console.log(one, deux, path.sep, (await import('./own.ts')).two, text)").stdout
    assert shown == '1 2 / 2 \nimport a from "b"; import("c")\n'
    assert "no export named" in cell("import { no } from './own.ts'").error.message
    cell("import { IncomingHttpHeaders } from 'http'", language="ts").check()
    assert "not a dependency" in cell("import 'late'").error.message
    box.files.write("node_modules/late/index.js", "exports.a = 7")
    assert cell("import late, { a } from 'late'; late.a + a").value == "14"


@once
def test_errors_name_their_cell_and_line_and_keep_the_state(cell):
    cell("const kept = 1;\nfunction fail() { throw new RangeError('no') }")
    error = cell("import 'node:os';\n\nfail()").error
    assert (error.name, error.message) == ("RangeError", "no")
    assert error.traceback == "RangeError: no\n    at fail (cell-1:2:25)\n    at cell-2:3:1"
    assert "cell-3:4:" in cell("enum E { a }\n\n\nnull!.x", language="ts").error.traceback
    for number, language in ((4, "js"), (5, "ts")):
        error = cell("\nconst x = ;", language=language).error
        assert error.name == "SyntaxError" and f"cell-{number}:2:" in error.traceback
    assert cell("import 'node:test'").ok
    assert cell("null.x").error.traceback.splitlines()[1:] == ["    at cell-7:1:6"]
    assert cell("throw 3").error.message == "3"
    late = cell("setTimeout(() => fail()); await new Promise((r) => setTimeout(r, 20)); kept")
    assert late.value == "1" and "RangeError" in late.stderr


@once
def test_displays_and_denials_belong_to_their_cell(cell):
    shown = cell("display(Deno.jupyter.html`<b>${1}</b>`); Deno.jupyter.image(Uint8Array.of(137))")
    assert shown.displays == [{"text/html": "<b>1</b>"}, {"image/png": b"\x89"}]
    for _ in range(2):
        result = cell("try { Deno.statSync('/etc/passwd') } catch {}")
        assert [each.allow for each in result.denials] == [("read", "/etc/passwd")]
    plain = cell("'x'.repeat(9000)", output=100)
    assert (len(plain.value), plain.truncated, plain.displays, plain.denials) == (100, True, [], [])


@pytest.mark.parametrize("wait", ["", "await new Promise((r) => setTimeout(r, 10))"])
@pytest.mark.timing
def test_a_timeout_interrupts_and_keeps_the_state(cell, wait):
    cell("let turns = 0")
    result = cell(f"while (performance.now() < 25000) {{ turns++; {wait} }}", timeout=0.3)
    assert (result.reason, result.restarted, result.stderr) == ("timeout", False, "")
    check = (
        "const was = turns; await new Promise((r) => setTimeout(r, 50)); was > 0 && was == turns"
    )
    assert cell(check).value == "true"


@once
@pytest.mark.timing
def test_a_cell_that_waits_for_ever_can_be_left_behind(cell):
    cell("const process = 'mine', Set = 1")
    assert cell("await new Promise(() => {})", timeout=0.1).reason == "timeout"
    result = cell("for (let i = 0; i < 40; i++) new Array(1e6).fill(i); process")  # It collects.
    assert (result.value, result.restarted) == ('"mine"', False)


@once
@pytest.mark.timing
def test_what_takes_the_state_says_so(cell):
    for code, status in (("Deno.exit(4)", 4), ("process.exit(5)", 5)):
        result = cell(f"var a = 1; {code}")
        assert (result.exit_code, result.restarted, result.stderr) == (status, True, "")
    assert cell("typeof a").value == '"undefined"'
    result = cell("await 1; while (performance.now() < 25000);", timeout=0.1)
    assert (result.reason, result.restarted) == ("timeout", True)
