"""The code interpreter's routes, through E2B's own SDK."""

import asyncio
import base64
import json
import zipfile

import pytest
import serving

from ringfence.plan import system

serving.require("e2b_code_interpreter")

import httpx  # noqa: E402
from e2b import NotFoundException, SandboxException, TimeoutException  # noqa: E402
from e2b_code_interpreter import AsyncSandbox, Sandbox  # noqa: E402


@pytest.fixture
def box(server):
    with Sandbox.create(envs={"LASTING": "from create"}) as created:
        yield created


def printed(execution):
    assert execution.error is None, execution.error
    return "".join(execution.logs.stdout)


def call(server, box, method, path, token=None, **options):
    token = box.traffic_access_token if token is None else token
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2B-Traffic-Access-Token": token}
    return httpx.request(method, server.url + path, headers=headers, verify=False, **options)


def test_cells_keep_state_and_give_output_values_errors_and_counts(box):
    first = box.run_code("import sys; x = 41; print('a\\u2028b'); print('c', file=sys.stderr)")
    assert (printed(first), "".join(first.logs.stderr), first.results) == ("a\u2028b\n", "c\n", [])
    second = box.run_code("x + 1")
    assert (second.text, first.execution_count, second.execution_count) == ("42", 1, 2)
    error = box.run_code("x = 0\n1 / x").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "line 2" in error.traceback
    ended = box.run_code("import os; os._exit(3)")
    assert "3" in ended.error.value and "variables are lost" in ended.logs.stderr[0]
    assert box.run_code("x").error.name == "NameError"


def test_output_arrives_while_the_cell_runs(box):
    other = box.create_code_context()
    waits = "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    execution = box.run_code(
        waits, on_stdout=lambda _: box.run_code("open('go', 'w')", context=other), timeout=20
    )
    assert printed(execution) == "ready\n"


def test_every_rich_form_arrives_in_its_field(box):
    forms = {"html": "<b>", "markdown": "*a*", "svg": "<svg/>", "latex": "$a$", "json": {"a": 1}}
    binary = {"png": b"\x89P", "jpeg": b"\xff\xd8", "pdf": b"%PDF"}
    execution = box.run_code(
        f"forms = {forms | binary!r}\n"
        "methods = {f'_repr_{k}_': lambda self, v=v: v for k, v in forms.items()}\n"
        "methods['_repr_mimebundle_'] = lambda self, **_: {'text/csv': 'a,b'}\n"
        "display(1); type('A', (), methods)()"
    )
    plain, rich = execution.results
    assert (plain.text, plain.is_main_result, rich.is_main_result) == ("1", False, True)
    assert {name: rich[name] for name in forms} == forms
    assert {name: base64.b64decode(rich[name]) for name in binary} == binary
    assert rich.extra == {"text/csv": "a,b"}


def test_tables_and_charts_come_with_their_data(box):
    serving.require("pandas", "matplotlib")
    [table] = box.run_code(
        "import pandas as pd\n"
        "pd.DataFrame({'n': [1.5, None], 'day': pd.to_datetime(['2020-01-02', None])})"
    ).results
    assert table.data == {"n": [1.5, None], "day": ["2020-01-02T00:00:00", None]}
    assert "<table" in table.html and table.is_main_result
    [figure] = box.run_code(
        "import matplotlib.pyplot as plt\n"
        "_, (a, b, c, d) = plt.subplots(4, dpi=20)\n"
        "a.plot([1, 2], [3, 4], label='up'); a.set_xlabel('Time (s)'); a.set_title('Rise')\n"
        "b.bar(['x', 'y'], [5, 6]); c.pie([1, 3], labels='p q'.split()); d.scatter([7], [8])\n"
        "plt.show()"
    ).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    line, bar, pie, dots = figure.chart.elements
    assert (line.type, line.title, line.x_unit) == ("line", "Rise", "s")
    assert [(each.label, each.points) for each in line.elements] == [("up", [(1, 3), (2, 4)])]
    assert [(each.label, each.value) for each in bar.elements] == [("x", 5), ("y", 6)]
    assert [(each.label, each.angle) for each in pie.elements] == [("p", 90), ("q", 270)]
    assert (dots.type, dots.elements[0].points) == ("scatter", [(7, 8)])


@pytest.mark.parametrize(
    ("language", "setting", "showing"),
    [
        ("python", "import os; x = 7", "print(x, *map(os.getenv, ['LASTING', 'ONCE'], '--'))"),
        ("bash", "x=7", "true; echo $x $LASTING $(printenv ONCE || echo -)"),
        ("ts", "let x: number = 7", "console.log(x, process.env.LASTING, process.env.ONCE ?? '-')"),
    ],
)
def test_a_calls_variables_last_for_that_call(box, language, setting, showing):
    if language == "ts" and not system.deno_program():
        serving.require("deno")
    envs = {"LASTING": "new", "ONCE": "it's $x"}
    printed(box.run_code(setting, language, envs=envs))
    assert printed(box.run_code(showing, language, envs=envs)) == "7 new it's $x\n"
    assert printed(box.run_code(showing, language)) == "7 from create -\n"


def test_a_variables_name_is_never_run_by_the_shell(box):
    assert "can't set" in box.run_code("true", "bash", envs={"echo hi;A": "1"}).error.value


@pytest.mark.timing
def test_a_client_that_leaves_interrupts_its_cell_and_keeps_the_state(box):
    box.run_code("import time")
    with pytest.raises(TimeoutException):
        box.run_code("try: time.sleep(30)\nexcept KeyboardInterrupt: x = 'heard'", timeout=0.5)
    assert box.run_code("x", timeout=10).text == "'heard'"


def test_contexts_are_apart_but_share_files(box):
    made = box.create_code_context(cwd="/tmp/new")
    assert (made.language, made.cwd) == ("python", "/tmp/new")
    box.run_code("x = 1; open('/tmp/new/a', 'w').close()")
    assert box.run_code("import os; os.listdir(), 'x' in dir()", context=made).text == (
        "(['a'], False)"
    )
    assert len(listed := box.list_code_contexts()) == 2 and made in listed

    box.restart_code_context(made)
    after = box.run_code("os", context=made)
    assert (after.error.name, after.execution_count) == ("NameError", 1)

    starts = "import subprocess; subprocess.Popen(['sleep', '30']).pid"
    is_alive = f"import os; os.path.exists('/proc/{box.run_code(starts, context=made).text}/cwd')"
    assert box.run_code(is_alive).text == "True"
    box.remove_code_context(made)
    assert box.run_code(f"{is_alive}, x").text == "(False, 1)"
    with pytest.raises(NotFoundException, match="context"):
        box.run_code("1", context=made)


def test_removing_a_context_or_killing_the_sandbox_ends_a_running_cell(box):
    made, sleeps = box.create_code_context(), "print('up', end=''); __import__('time').sleep(30)"
    removed = box.run_code(sleeps, context=made, on_stdout=lambda _: box.remove_code_context(made))
    killed = box.run_code(sleeps, on_stdout=lambda _: box.kill())
    assert (removed.error.name, killed.error.name) == ("Cancelled", "Cancelled")
    with pytest.raises(TimeoutException, match="was not found"):
        box.run_code("1")


def test_what_cannot_be_done_is_refused_by_name(server, box):
    with pytest.raises(SandboxException, match="cells in 'java'; use one of python"):
        box.run_code("1", "java")
    with pytest.raises(SandboxException, match="cwd: '/usr/nowhere'"):
        box.create_code_context(cwd="/usr/nowhere")
    with pytest.raises(SandboxException, match=r"400.*no NUL"):
        box.create_code_context(cwd="a\0b")
    made = [box.create_code_context() for _ in range(16)]
    with pytest.raises(SandboxException, match="can have 16 contexts"):
        box.create_code_context()
    box.remove_code_context(made[0])
    assert box.run_code("1", context=box.create_code_context()).text == "1"
    for body in (b"{", b'{"code": 1}', b'{"code": "", "language": "bash", "context_id": "a"}'):
        assert call(server, box, "POST", "/execute", content=body).status_code == 400


def test_every_route_needs_this_sandboxs_token(server, box):
    place = f"/contexts/{box.create_code_context().id}"
    routes = [("POST", "/execute"), ("POST", "/contexts"), ("GET", "/contexts")]
    with Sandbox.create() as other:
        for route in [*routes, ("POST", f"{place}/restart"), ("DELETE", place)]:
            statuses = [
                call(server, box, *route, token, json={"code": "1"}).status_code
                for token in ("", other.traffic_access_token, None)
            ]
            assert statuses[:2] == [401, 502] and statuses[2] < 300


def test_notebook_lines_run(box, tmp_path):
    cell = "name = 'a'\nfor n in range(2):\n    !echo {name}{n} {unset}\nseen = !echo b\nseen"
    execution = box.run_code(f"%matplotlib inline\n{cell}")
    assert (printed(execution), execution.text) == ("a0 {unset}\na1 {unset}\n", "['b']")
    assert box.run_code("%cd /tmp\n%env A=b\n%pwd").text == "'/tmp'"
    box.run_code("%%writefile note\nkept\n")
    assert printed(box.run_code("%%bash\ncat note\necho $A")) == "kept\nb\n"
    assert "doesn't support %timeit" in box.run_code("%timeit 1").error.value

    name = "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w") as wheel:
        wheel.writestr("tiny.py", "x = 5")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    box.run_code(f"open({name!r}, 'wb').write({(tmp_path / name).read_bytes()!r})")
    installed = box.run_code(f"%pip install -q --no-index {name}\nimport tiny; tiny.x")
    assert installed.text == "5", installed


def test_the_templates_rules_and_log_hold_in_every_context(tmp_path):
    log = tmp_path / "audit.jsonl"
    flags = ["--deny-patterns", "forbidden", "--audit", log]
    with serving.serve(*flags) as strict, Sandbox.create(**strict.options) as box:
        made = box.create_code_context()
        assert printed(box.run_code("!echo fine", context=made)) == "fine\n"
        assert box.run_code("!echo forbidden", context=made).error.name == "Denied"
        assert box.run_code("echo forbidden", "bash").error.name == "Denied"
        assert box.run_code("6 * 7", context=made).text == "42"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert "6 * 7" in [record.get("code") for record in records]


@pytest.mark.timing
def test_the_templates_timeout_holds_in_every_context(tmp_path):
    log = tmp_path / "audit.jsonl"
    flags = ["--timeout", "1", "--audit", log]
    with serving.serve(*flags) as strict, Sandbox.create(**strict.options) as box:
        made = box.create_code_context()
        assert box.run_code("while True: pass", context=made).error.name == "TimeoutError"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert "while True: pass" in [record.get("code") for record in records]


def test_clients_at_once_get_their_own_answers(server):
    async def client(number):
        async with await AsyncSandbox.create(envs={"WHO": str(number)}) as box:
            made = await box.create_code_context()
            await box.run_code(f"x = {number}", context=made)
            cell = "import os; print(os.environ['WHO']); x"
            execution = await box.run_code(cell, context=made)
            return printed(execution), execution.text

    async def everyone():
        return await asyncio.gather(*map(client, range(12)))

    assert asyncio.run(everyone()) == [(f"{n}\n", str(n)) for n in range(12)]
