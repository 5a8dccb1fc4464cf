import asyncio
import functools
import io
import json
import runpy
import sys
import tarfile
from pathlib import Path

import pytest
from matrix import problem_with
from serving import require

import ringfence
from ringfence import PolicyError

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "openai_agent.py"


@pytest.fixture
def Client(monkeypatch):
    require("agents")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import set_tracing_disabled

    from ringfence.integrations.openai_agents import RingfenceSandboxClient

    set_tracing_disabled(True)
    return RingfenceSandboxClient


def awaited(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


async def said(session, command):
    result = await session.exec(command)
    assert result.ok(), result.stderr
    return result.stdout.decode()


def stored(client, session):
    return json.loads(json.dumps(client.serialize_session_state(session.state)))


def test_the_example_holds_the_shell_tool_to_the_policy(Client, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    found, stopped, answer = capsys.readouterr().out.splitlines()
    assert (found, answer) == ("120", "The largest order is 120.")
    assert "raise `timeout`" in stopped


@awaited
async def test_commands_and_files(Client):
    from agents.sandbox import Manifest, errors
    from agents.sandbox.entries import Dir, File

    manifest = Manifest(
        entries={"a": Dir(children={"b.txt": File(content=b"one\n")})},
        environment={"value": {"WHO": "me"}},
    )
    client = Client(deny_patterns=["^touch"], output="1KiB", env={"PATH": "/mine:/usr/bin:/bin"})
    async with await client.create(manifest=manifest) as session:
        assert (
            await said(session, "echo $WHO $PATH; cat a/b.txt") == "me /mine:/usr/bin:/bin\none\n"
        )
        await session.write(Path("c/it's $(x)"), io.BytesIO(b"\xff\0"))
        assert (await session.read(Path("c/it's $(x)"))).read() == b"\xff\0"
        await session.apply_patch(
            {"type": "update_file", "path": "a/b.txt", "diff": "@@\n-one\n+two\n"}
        )
        assert await said(session, "cat a/b.txt") == "two\n"
        await session.rm("c", recursive=True)
        assert [Path(entry.path).name for entry in await session.ls(".")] == ["a"]
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("c"))
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 20", timeout=0.1)
        with pytest.raises(PolicyError, match="one user"):
            await session.exec("id", user="root")
        for command, status, note in [
            ("exit 3", 3, b""),
            ("touch x", 126, b"deny_patterns"),
            ("seq 99999; sleep 20", 137, b"`output`"),
        ]:
            result = await session.exec(command)
            assert result.exit_code == status and note in result.stderr
    assert not await session.running()


@awaited
async def test_a_terminal_takes_input_and_ends_with_the_session(Client):
    from agents.sandbox import errors

    async with await Client().create() as session:
        asking = await session.pty_exec_start(
            "test -t 0 && read x && echo got $x; exit 4", tty=True, yield_time_s=0
        )
        number = asking.process_id
        done = await session.pty_write_stdin(session_id=number, chars="é\n", yield_time_s=20)
        assert (done.process_id, done.exit_code) == (None, 4) and "got é" in done.output.decode()
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=number, chars="")
        piped = await session.pty_exec_start("cat; sleep 20", yield_time_s=0)
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=piped.process_id, chars="x")
        long = await session.pty_exec_start("seq 9999", max_output_tokens=20)
        assert long.exit_code == 0 and len(long.output) < 300 and long.original_token_count > 20


@awaited
async def test_only_the_clients_ports_are_exposed(Client):
    from agents.sandbox import errors

    client = Client(exposed_ports=[8000])
    async with await client.create() as session:
        code = "import socket; s = socket.create_server(('127.0.0.1', 8000)); print(flush=True); s.accept()[0].send(b'hi')"
        server = await client.sandbox(session).spawn([sys.executable, "-c", code])
        await anext(server.output())
        endpoint = await session.resolve_exposed_port(8000)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        assert await reader.read() == b"hi"
        writer.close()
        payload = stored(client, session) | {"exposed_ports": [8001]}
    async with await client.resume(client.deserialize_session_state(payload)) as session:
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8001)


@pytest.mark.parametrize("backend_name", ["auto", "landlock"])
@awaited
async def test_another_client_resumes_the_workspace_without_its_ephemeral_files(
    Client, tmp_path, backend_name
):
    from agents.sandbox import LocalSnapshotSpec, Manifest
    from agents.sandbox.entries import File

    if problem := problem_with(backend_name):
        pytest.skip(problem)
    manifest = Manifest(
        entries={"gone": File(content=b"x"), "key": File(content=b"fresh", ephemeral=True)}
    )
    client = Client(backend=backend_name)
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)
    ) as session:
        await said(
            session, "rm gone; echo stale > key; mkdir d; echo kept > d/key; ln -s d/key link"
        )
    (saved,) = tmp_path.iterdir()
    with tarfile.open(saved) as tar:
        assert "workspace/key" not in tar.getnames() and "workspace/d/key" in tar.getnames()
    other = Client(backend=backend_name)
    async with await other.resume(
        other.deserialize_session_state(stored(client, session))
    ) as again:
        assert await said(again, "ls; cat link key") == "d\nkey\nlink\nkept\nfresh"
        await said(again, "echo newer > link")
        attached = await other.resume(other.deserialize_session_state(stored(other, again)))
        await attached.start()
        assert await said(attached, "cat link") == "newer\n"

    saved.write_bytes(damaged := saved.read_bytes()[:-30])
    broken = await other.resume(again.state)
    with pytest.raises(PolicyError, match="cut short"):
        await broken.start()
    await broken.aclose()
    assert saved.read_bytes() == damaged


@awaited
async def test_the_plain_tar_of_another_client_is_unpacked(Client):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("./a"))
    async with await Client().create() as session:
        await session.hydrate_workspace(io.BytesIO(data.getvalue()))
        assert await said(session, "ls") == "a\n"


@awaited
async def test_a_cancelled_restore_leaves_no_sandbox_without_an_owner(Client, monkeypatch):
    client = Client()
    async with await client.create() as session:
        old, saved = client.sandbox(session), await session.persist_workspace()
        close = old.close

        async def cancelled():
            await close()
            raise asyncio.CancelledError

        monkeypatch.setattr(old, "close", cancelled)
        with saved, pytest.raises(asyncio.CancelledError):
            await session.hydrate_workspace(saved)
        new = client.sandbox(session)
        assert (await new.run("true")).ok
    with pytest.raises(ringfence.SandboxError, match="closed"):
        await new.run("true")


@pytest.mark.parametrize("mode", ["overlay", "write"])
@awaited
async def test_resuming_never_overwrites_the_hosts_folder(Client, tmp_path, mode):
    from agents.sandbox import LocalSnapshotSpec, Manifest
    from agents.sandbox.entries import File

    (project := tmp_path / "project").mkdir()
    (project / ".git/hooks").mkdir(parents=True)
    (project / "mine").write_text("old")
    client = Client(workspace=project, workspace_mode=mode)
    manifest = Manifest(
        entries={"work": File(content=b"start"), "key": File(content=b"", ephemeral=True)}
    )
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path / "saved")
    ) as session:
        await said(session, "printf done > work")
    assert (project / "work").exists() == (mode == "write")
    (project / "mine").write_text("new")
    async with await client.resume(
        client.deserialize_session_state(stored(client, session))
    ) as again:
        if mode == "overlay":
            with pytest.raises(ringfence.Conflict):
                await client.sandbox(again).commit()
            await client.sandbox(again).commit("work")
    assert [(project / name).read_text() for name in ("mine", "work")] == ["new", "done"]


@awaited
async def test_a_manifest_never_widens_the_policy(Client, tmp_path):
    from agents.sandbox import Manifest, SandboxPathGrant, User, errors
    from agents.sandbox.entries import InContainerMountStrategy, RcloneMountPattern, S3Mount

    (canary := tmp_path / "canary").write_text("seen")
    granted = Manifest(extra_path_grants=[SandboxPathGrant(path=str(tmp_path))])
    async with await Client(read=[tmp_path]).create(manifest=granted) as session:
        assert (await session.read(canary)).read() == b"seen"
        with pytest.raises(errors.WorkspaceArchiveWriteError, match="Read-only"):
            await session.write(canary, io.BytesIO(b"changed"))
    mount = S3Mount(
        bucket="example", mount_strategy=InContainerMountStrategy(pattern=RcloneMountPattern())
    )
    for manifest, field in [
        (granted, "extra_path_grants"),
        (
            Manifest(extra_path_grants=[SandboxPathGrant(path="/usr", host_path=str(tmp_path))]),
            "host_path",
        ),
        (Manifest(root=str(tmp_path)), "root"),
        (Manifest(users=[User(name="other")]), "users"),
        (Manifest(entries={"bucket": mount}), "mounts"),
    ]:
        with pytest.raises(PolicyError, match=f"manifest {field}"):
            await (await Client().create(manifest=manifest)).start()
    assert canary.read_text() == "seen"


@awaited
async def test_what_is_hidden_is_not_copied_in_from_the_host(Client, tmp_path, monkeypatch):
    from agents.sandbox import Manifest
    from agents.sandbox.capabilities import LocalDirLazySkillSource
    from agents.sandbox.entries import Dir, LocalDir, LocalFile

    monkeypatch.chdir(tmp_path)
    (skill := tmp_path / "app/deploy").mkdir(parents=True)
    (skill / "SKILL.md").write_text("steps")
    (skill / "key.pem").write_text("canary")
    folder, file = LocalDir(src="app"), LocalFile(src="app/deploy/key.pem")
    both = Manifest(entries={"a": folder, "b": file})
    async with await Client(hide=["*.key"]).create(manifest=both) as session:
        assert await said(session, "cat a/deploy/key.pem b") == "canarycanary"
    for hide, entry in [
        ("deploy/key.pem", folder),
        ("*.pem", Dir(children={"inner": file})),
        (str(tmp_path.parent), file),
    ]:
        session = await Client(hide=[hide]).create(manifest=Manifest(entries={"a": entry}))
        with pytest.raises(PolicyError, match=r"hide: it covers .*key\.pem"):
            await session.start()
        assert not await session.running()
    async with await Client(hide=["*.pem"]).create() as session:
        with pytest.raises(PolicyError, match=r"hide: it covers .*key\.pem"):
            await LocalDirLazySkillSource(source=folder).load_skill(
                skill_name="deploy", session=session, skills_path="skills"
            )
        assert "key.pem" not in await said(session, "ls -R")


def test_a_missing_framework_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "agents.sandbox", None)
    with pytest.raises(ImportError, match=r"pip install .*openai-agents"):
        runpy.run_path(str(Path(ringfence.__file__).parent / "integrations/openai_agents.py"))
