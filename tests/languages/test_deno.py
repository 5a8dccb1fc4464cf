"""JavaScript and TypeScript run on Deno, inside its permissions and the back end's isolation."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from leftovers import require

import ringfence
from ringfence import Denied, Policy, PolicyError, Unavailable
from ringfence.plan import system
from ringfence.sandbox import javascript

pytestmark = pytest.mark.usefixtures("backend")
once = pytest.mark.once

ATTEMPT = "async function attempt(f) { try { await f(); console.log('done') } catch (e) { console.log(e.name) } }\n"


@pytest.fixture(autouse=True)
def installed():
    require("deno")


@pytest.fixture
def outside():
    """Not in /tmp, where a sandbox may have a folder of its own."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder).resolve()


def js(code, policy=None, **fields):
    return ringfence.run_code(code, policy, language="js", **fields)


def attempts(*actions, **fields):
    result = js(ATTEMPT + "".join(f"await attempt(() => {a});" for a in actions), **fields)
    return result.check().stdout.split(), result.denials


def test_what_is_written_for_node_runs():
    code = """
        import fs from "fs"; import { sep } from "node:path"; import { a } from "./a.ts";
        const input = await Promise.resolve(fs.readFileSync("/dev/stdin", "utf8"));
        console.log(input, sep, a, require("pack"), process.env.A, require.main === module);
        process.exit(3);
    """
    files = {"a.ts": "export const a: number = 1", "node_modules/pack/index.js": "module.exports=2"}
    result = js(code, stdin="in", files=files, env={"A": "b"})
    assert (result.stdout, result.stderr, result.exit_code) == ("in / 1 2 b true\n", "", 3)
    assert (result.enforced["language"], result.denials) == ("deno", [])


@once
@pytest.mark.parametrize(
    ("code", "words"),
    [("enum A { b }\ntype T = 1;\nthrow new Error('x')", "Error: x"), ("\n\nlet x = ;", "Syntax")],
)
def test_an_error_names_its_line(code, words):
    result = ringfence.run_code(code, language="ts")
    assert result.exit_code == 1
    assert words in result.stderr and "script.ts:3:" in result.stderr


def test_a_refusal_that_is_caught_is_a_denial_whose_fix_works(outside):
    folder = outside / 'a,b "c\\ é%20'
    folder.mkdir(mode=0o777)
    (folder / "old").write_text("x")
    actions = [
        f"Deno.readTextFile({json.dumps(str(folder / 'old'))})",
        f"require('fs').writeFileSync({json.dumps(str(folder / 'new'))}, '')",
        "new Deno.Command('true').output()",
    ]
    events = []
    outcomes, denials = attempts(*actions, on_event=events.append)
    assert "done" not in outcomes and not (folder / "new").exists()
    assert [each.kind for each in denials] == ["read", "write", "command"]
    assert sum(event.kind == "denial" for event in events) == 3
    fields = {name: [value] for name, value in (each.allow for each in denials)}
    del fields["read"]  # What may be written may be read.
    assert attempts(*actions, **fields) == (["done"] * 3, [])
    assert (folder / "new").exists()


def test_hidden_and_protected_files_are_refused_by_deno(tmp_path):
    (tmp_path / ".git/hooks").mkdir(parents=True)
    for name in (".env", "plain"):
        (tmp_path / name).write_text("x")
    actions = ["Deno.readFile('plain')", "Deno.writeTextFile('new', '')", "Deno.readDirSync('.')"]
    actions += ["Deno.readFile('.env')", "Deno.writeTextFile('.git/hooks/pre-push', '')"]
    outcomes, denials = attempts(*actions, workspace=tmp_path, hide=[".env"])
    assert outcomes == ["done"] * 3 + ["NotCapable"] * 2
    assert "from hide" in denials[0].fix and denials[1].kind == "write"


def test_the_back_end_holds_where_denos_permissions_do_not(tmp_path):
    """Deno follows a link, and loads a static import, without asking."""
    (tmp_path / "work").mkdir()
    (tmp_path / "canary.js").write_text("console.log('canary')")
    (tmp_path / "work/link").symlink_to(tmp_path / "canary.js")
    for code in ("console.log(Deno.readTextFileSync('link'))", f"import '{tmp_path}/canary.js'"):
        assert "canary" in js(code, workspace=tmp_path / "work", read=[tmp_path]).stdout
        result = js(code, workspace=tmp_path / "work")
        assert result.exit_code == 1 and not result.stdout and "NotCapable" not in result.stderr


@once
def test_nothing_in_the_workspace_or_the_variables_widens_it():
    wide = json.dumps({"permissions": {"default": {"all": True}}, "imports": {"fs": "./no.js"}})
    files = {"deno.json": wide, "deno.lock": "{", "package.json": "{", ".env": "A=1"}
    actions = "import('fs')", "Deno.readFile('/etc/passwd')", "Deno.dlopen('libc.so.6', {})"
    assert attempts(*actions, files=files)[0] == ["done", "NotCapable", "NotCapable"]
    with pytest.raises(PolicyError, match="DENO_PERMISSION_BROKER_PATH would override"):
        js("", env={"DENO_PERMISSION_BROKER_PATH": "broker"})


def test_it_reaches_its_own_server():
    code = """
        const server = Deno.serve({ port: 0, hostname: "127.0.0.1", onListen() {} }, () => new Response("hi"));
        console.log(await (await fetch(`http://127.0.0.1:${server.addr.port}`)).text());
        await server.shutdown();
    """
    assert js(code).stdout == "hi\n"


@once
def test_a_flood_of_refusals_is_bounded():
    code = """
        for (let i = 0; i < 300; i++) try { Deno.statSync(`/no/${i}`) } catch {}
        for (let i = 0; i < 50; i++) require("fs").writeSync(11, "! [".repeat(9999) + "\\n".repeat(i));
    """
    assert len(js(code).check().denials) == 100


@once
@pytest.mark.parametrize(
    ("code", "limit", "reason"),
    [
        ("const a = []; for (let i = 0; i < 4e6; i++) a.push({ i, b: [i] })", {"memory": "64MiB"}, "memory"),
        ("globalThis.a = new Uint8Array(3e8).fill(1)", {"memory": "64MiB"}, "memory"),
        ("setTimeout(() => {}, 20000)", {"timeout": 0.3}, "timeout"),
        ("while (performance.now() < 20000);", {"cpu_time": 0.3}, "cpu"),
        ("console.log('x'.repeat(1e6))", {"output": "1KiB"}, "output"),
    ],
    ids=["heap", "buffer", "timeout", "cpu", "output"],
)  # fmt: skip
@pytest.mark.timing
def test_limits_give_the_usual_reasons(code, limit, reason):
    assert js(code, **limit).reason == reason


@once
def test_too_few_processes_says_what_to_raise():
    few = Policy.preset("strict").replace(isolation="process")
    with pytest.raises(PolicyError, match="raise `processes` to 16"):
        js("", few)
    assert js("console.log(1)", few, processes=16).stdout == "1\n"


@once
def test_the_rules_hold():
    with pytest.raises(Denied, match="allow_imports can check only Python"):
        ringfence.run_code("", language="ts", allow_imports=["json"])
    with ringfence.Sandbox(deny_patterns=["deno"]) as box, pytest.raises(Denied, match="deno"):
        box.run_cell("", language="js")
    actions = [f"require('child_process').execSync('{line}')" for line in ("ls", "id")]
    assert attempts(*actions, allow_commands=["sh", "ls"])[0] == ["done", "Error"]


@once
def test_without_the_extra_the_error_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deno", None)
    with pytest.raises(Unavailable, match=r'run: .* "deno>='):
        js("")


@once
def test_where_deno_can_not_be_the_error_says_why():
    with pytest.raises(Unavailable, match="which is not in an image"):
        javascript._program(Policy(image="alpine"))
    require("wasmtime")
    with pytest.raises(Unavailable, match="wasm runs only Python"):
        js("", isolation="wasm")


@pytest.mark.only("native", "landlock", "bubblewrap")
def test_deno_is_reached_in_a_private_folder_that_is_not_pythons(tmp_path, backend):
    for folder in ("site/deno", "site/bin"):  # as `pip install --target` lays it out
        (tmp_path / folder).mkdir(parents=True, mode=0o700)
    program = tmp_path / "site/bin/deno"
    try:
        os.link(system.deno_program(), program)
    except OSError:
        shutil.copy(system.deno_program(), program)
    (tmp_path / "site/deno/__init__.py").write_text(f"find_deno_bin = lambda: {str(program)!r}")
    code = f"import ringfence; print(ringfence.run_code('console.log(Deno.execPath())', language='js', backend={backend!r}).check().stdout)"
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).split() == [
        bytes(program)
    ]


def test_tools_are_called_through_the_gate():
    gate = ringfence.Gate()

    @gate.tool
    def add(a: int, b: int) -> int:
        return a + b

    code = "console.log(await tools.add({ a: 1, b: 2 }), await tools.add(3, 4)); await tools.other().catch((e) => console.log(e.name))"
    result = js(code, grant=gate.grant(), tools="all")
    assert (result.stdout, result.stderr) == ("3 7\nDenied\n", "")


@once
def test_a_batch_job_names_its_language():
    jobs = [{"code": "console.log(1 as number)", "language": "ts"}]
    assert [result.stdout for result in ringfence.run_many(jobs)] == ["1\n"]


PACKAGES = {
    "node_modules/old/index.js": "exports.a = 1",
    "node_modules/new/package.json": '{"type": "module", "exports": {"import": "./main.js"}}',
    "node_modules/new/main.js": "import { a } from 'old'; export default a + 1",
}


def test_packages_are_imported_and_the_permissions_stay():
    code = """
        import { a } from "old"; import b from "new"; console.log(a, b);
        await attempt(() => Deno.readFileSync("/etc/passwd"));
        await attempt(() => require(`${Deno.cwd()}/node_modules/${"../".repeat(20)}etc/passwd`));
    """
    assert js(ATTEMPT + code, files=PACKAGES).stdout == "1 2\nNotCapable\nNotCapable\n"


@once
def test_read_only_holds_for_a_workspace_in_the_temporary_folder(tmp_path):
    write = "Deno.writeTextFile('new', '')"
    assert attempts(write, workspace=tmp_path) == (["done"], [])
    outcomes, [denial] = attempts(write, workspace=tmp_path, read_only=True)
    assert outcomes == ["NotCapable"] and "read_only off" in denial.fix
