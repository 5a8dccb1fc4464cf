"""The control routes, through E2B's own SDKs."""

import asyncio
import re
import time
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
import serving

serving.require("e2b", "httpx", "jsonschema")

import httpx  # noqa: E402
from e2b import (  # noqa: E402
    AsyncSandbox,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
)


def run(sandbox, command):
    return sandbox.commands.run(command).stdout


def ids(pages):
    return [info.sandbox_id for info in pages.next_items()]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_sandbox_works_at_home_with_its_variables(server):
    with Sandbox.create(envs={"GREETING": "hé llo"}, metadata={"a": "b"}, timeout=90) as sandbox:
        assert run(sandbox, "pwd; echo ~ $GREETING") == "/home/user\n/home/user hé llo\n"
        info = sandbox.get_info()
        assert (info.template_id, info.metadata, info.memory_mb) == ("base", {"a": "b"}, 1024)
        assert 89 < (info.end_at - info.started_at).total_seconds() < 95
        assert run(Sandbox.connect(sandbox.sandbox_id), "echo $GREETING") == "hé llo\n"
    assert not sandbox.is_running()
    assert sandbox.kill() is False
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_the_async_sdk_goes_through_a_whole_life(server):
    async def live():
        sandbox = await AsyncSandbox.create(metadata={"kind": "async"})
        await sandbox.files.write("a", "kept")
        await sandbox.set_timeout(60)
        assert await sandbox.get_metrics()
        assert await sandbox.pause()
        (listed,) = await AsyncSandbox.list(SandboxQuery({"kind": "async"})).next_items()
        assert listed.state == SandboxState.PAUSED
        await sandbox.connect()
        (fork,) = await sandbox.fork()
        assert await fork.files.read("a") == "kept"
        assert [await fork.kill(), await sandbox.kill()] == [True, True]

    asyncio.run(live())


def test_lists_are_filtered_and_paged(server):
    odd = {"a b&=": "ü%20+", "empty": ""}
    made = [Sandbox.create(metadata=odd | {"n": str(n)}) for n in range(4)]
    first, second, third, fourth = (each.sandbox_id for each in made)
    made[1].pause()
    assert ids(Sandbox.list(SandboxQuery(odd | {"n": "2"}))) == [third]
    assert ids(Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED]))) == [second]
    assert ids(Sandbox.list(SandboxQuery(template="code-interpreter-v1"))) == []
    after = made[2].get_info().started_at + timedelta(microseconds=1)
    assert ids(Sandbox.list(SandboxQuery(started_after=after))) == [fourth]
    assert ids(Sandbox.list(order="asc")) == [first, second, third, fourth]
    pages = Sandbox.list(limit=2)
    assert ids(pages) == [fourth, third]
    made[2].kill()  # The place holds, though the sandbox that marks it has gone.
    assert ids(pages) == [second, first]
    assert not pages.has_next
    for each in made:
        each.kill()


def test_a_timeout_kills_or_pauses_and_connecting_only_extends(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(lifecycle=lifecycle) as pausing, Sandbox.create(timeout=100) as dying:
        end = dying.get_info().end_at
        assert dying.connect(timeout=5).get_info().end_at == end
        assert dying.connect(timeout=200).get_info().end_at > end
        pausing.files.write("a", "kept")
        pausing.set_timeout(0)
        dying.set_timeout(0)
        until(lambda: not dying.is_running() and not pausing.is_running())
        with pytest.raises(SandboxNotFoundException):
            dying.get_info()
        assert pausing.get_info().state == SandboxState.PAUSED
        assert pausing.files.read("a") == "kept"
        assert pausing.get_info().state == SandboxState.RUNNING


def test_metrics_show_what_is_used(sandbox):
    run(sandbox, "head -c 5000000 /dev/zero > big")
    last = sandbox.get_metrics()[-1]
    assert last.disk_used >= 5_000_000
    assert (last.mem_total, last.disk_total) == (1 << 30, 512 << 20)
    assert sandbox.get_metrics(start=datetime.now(UTC) + timedelta(hours=1)) == []


def test_a_pause_keeps_the_home_folder_and_what_pip_installed(sandbox, tmp_path):
    with zipfile.ZipFile(tmp_path / "wheel", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "tiny.py,,\ntiny-1.dist-info/METADATA,,\ntiny-1.dist-info/RECORD,,\n",
        }.items():
            wheel.writestr(f"tiny-1.dist-info/{name}", text)
    fresh = run(sandbox, "ls /tmp")  # It has the way to our Python, if that is under /tmp.
    sandbox.files.write("/tmp/tiny-1-py3-none-any.whl", (tmp_path / "wheel").read_bytes())
    run(sandbox, "pip install -q --no-index --no-deps /tmp/*.whl; echo kept > ~/.profile_of_mine")
    sandbox.commands.run("sleep 30", background=True)
    for _ in range(2):  # What was carried in once is carried on.
        assert sandbox.pause() is True
        assert sandbox.pause() is False
        assert not sandbox.is_running()
        sandbox.connect()
    assert run(sandbox, "python -c 'import tiny; print(tiny.answer)'") == "42\n"
    assert run(sandbox, "ls -A ~; ls /tmp") == f".profile_of_mine\n{fresh}"
    assert sandbox.commands.list() == []


def test_snapshots_are_listed_started_from_replaced_and_deleted(server):
    with Sandbox.create(envs={"A": "1"}) as sandbox:
        sandbox.files.write("a", "old")
        unnamed, _ = sandbox.create_snapshot(), sandbox.create_snapshot("team/ready")
        sandbox.files.write("a", "new")
        named = sandbox.create_snapshot("team/ready")
        assert sandbox.list_snapshots().next_items() == [named, unnamed]
    assert Sandbox.list_snapshots(name="team/ready").next_items() == [named]
    for template, text in ((unnamed.snapshot_id, "old"), ("team/ready", "new")):
        with Sandbox.create(template) as restored:
            assert run(restored, "cat a; echo $A") == f"{text}1\n"
        assert [Sandbox.delete_snapshot(template) for _ in range(2)] == [True, False]
        with pytest.raises(SandboxException, match="no template or snapshot"):
            Sandbox.create(template)


def test_forks_start_alike_and_then_part(sandbox):
    sandbox.files.write("a", "shared")
    one, two = sandbox.fork(count=2)
    with one, two:
        one.files.write("a", "own")
        assert [each.files.read("a") for each in (sandbox, one, two)] == ["shared", "own", "shared"]
    assert not sandbox.files.exists(".ringfence-installs.tar.gz")


def test_an_idempotency_key_makes_one_sandbox(server):
    with Sandbox.create(idempotency_key="once") as sandbox:
        assert Sandbox.create(idempotency_key="once").sandbox_id == sandbox.sandbox_id
        with pytest.raises(SandboxException, match="409"):
            Sandbox.create(idempotency_key="once", timeout=7)


def test_a_request_can_have_less_than_its_template_and_never_more(server):
    with Sandbox.create(memory_mb=64) as small:
        assert run(small, "python -c 'b\"x\" * (20 << 20)'; echo $?") == "0\n"
        with pytest.raises(SandboxException):
            run(small, "python -c 'b\"x\" * (200 << 20)'")
    for more in (
        {"memory_mb": 2048},
        {"cpu_count": 9999},
        {"network": {"allow_out": ["example.com"]}},
    ):
        with pytest.raises(SandboxException, match=r"403: the template base .* only narrow"):
            Sandbox.create(**more)
    with Sandbox.create(allow_internet_access=True) as usual:
        assert usual.get_info().allow_internet_access is False
    assert ids(Sandbox.list()) == []


def test_what_is_not_supported_is_refused_by_name(sandbox):
    for what, call in {
        "`memory`": lambda: sandbox.pause(mode="full"),
        "`volume_mounts`": lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
        "`egress_proxy`": lambda: sandbox.update_network({"egress_proxy": {"address": "a:1"}}),
        "`https_ports`": lambda: Sandbox.create(network={"https_ports": [3000]}),
    }.items():
        with pytest.raises(SandboxException, match=f"501: ringfence doesn't support {what}"):
            call()
    assert sandbox.get_host(80).endswith(".invalid")
    assert sandbox.is_running()


def test_the_paths_of_older_sdks_answer(server):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}) as client:
        made = client.post("/sandboxes", json={"templateID": "base", "secure": True}).json()
        one = f"/sandboxes/{made['sandboxID']}"
        assert [each["sandboxID"] for each in client.get("/sandboxes").json()] == [one[11:]]
        steps = "connect resume pause resume pause connect".split()
        statuses = [client.post(f"{one}/{step}").status_code for step in steps]
        assert statuses == [200, 409, 204, 201, 204, 201]
        assert client.delete(one).status_code == 204


def test_openapi_describes_each_route_and_its_answers(server, sandbox):
    import jsonschema

    from ringfence.server.e2b.app import ROUTES

    with httpx.Client(base_url=server.url) as client:
        described = client.get("/openapi.json").json()
        operations = {
            (method.upper(), path): operation
            for path, methods in described["paths"].items()
            for method, operation in methods.items()
        }
        assert len(operations) == len(ROUTES)
        for (method, path), operation in operations.items():
            assert operation["summary"]
            url = re.sub("{.*?}", sandbox.sandbox_id, path)
            status = client.request(method, url).status_code
            assert status == (401 if operation["security"] else 200), (method, path)
            if method == "GET" and {"key": []} in operation["security"] and path != "/metrics":
                schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
                found = client.get(url, headers={"X-API-Key": server.key}).json()
                jsonschema.validate(found, schema | {"components": described["components"]})
        assert client.post("/v3/templates").status_code == 501
