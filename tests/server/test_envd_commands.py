import asyncio

import pytest
import serving
from leftovers import eventually

serving.require("e2b")
import e2b  # noqa: E402


def test_a_command_gives_both_streams_and_its_exit_code(sandbox):
    done = sandbox.commands.run("echo out; echo é >&2")
    assert (done.stdout, done.stderr, done.exit_code, done.error) == ("out\n", "é\n", 0, None)
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("echo last; nonesuch")
    assert (failed.value.exit_code, failed.value.stdout) == (127, "last\n")
    assert "line 1: nonesuch: command not found" in failed.value.stderr


def test_variables_come_from_the_sandbox_and_the_call(server):
    with e2b.Sandbox.create(envs={"A": "1", "B": "1"}) as sandbox:
        assert sandbox.commands.run("echo $A$B", envs={"B": "$(2)"}).stdout == "1$(2)\n"
        assert sandbox.commands.run("echo $B", shell=["/bin/sh", "-c"]).stdout == "1\n"
        with pytest.raises(e2b.InvalidArgumentException, match="A=B"):
            sandbox.commands.run("true", envs={"A=B": "1"})


def test_cwd_is_a_folder_inside(sandbox):
    home = sandbox.commands.run("mkdir sub; pwd").stdout.strip()
    assert sandbox.commands.run("pwd", cwd="~/sub").stdout == f"{home}/sub\n"
    with pytest.raises(e2b.InvalidArgumentException, match="is no folder"):
        sandbox.commands.run("pwd", cwd="missing")


def test_the_users_profile_is_read(sandbox):
    sandbox.commands.run("echo 'export MINE=yes' > ~/.profile")
    assert sandbox.commands.run("echo $MINE").stdout == "yes\n"


def test_the_systems_profile_keeps_the_sandboxs_path():
    with serving.serve("--read", "/etc/profile") as server:  # noqa: SIM117
        with e2b.Sandbox.create(**server.options) as sandbox:
            run = sandbox.commands.run
            run("test -r /etc/profile")
            path = run("printf %s $PATH", shell=["/bin/sh", "-c"]).stdout
            assert run("printf %s $PATH").stdout.startswith(f"{path}:")


def test_there_is_one_user_and_it_is_not_root(sandbox):
    assert sandbox.commands.run("id -u", user="user").stdout != "0\n"
    for call in (sandbox.commands.run, sandbox.files.read, sandbox.files.list):
        with pytest.raises(e2b.InvalidArgumentException, match="'root' can't be had"):
            call("id", user="root")


def test_a_timeout_ends_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 20", timeout=0.2)
    assert eventually(sandbox.commands.list, is_=[]) == []


def test_a_background_command_is_listed_by_its_real_pid_and_killed(sandbox):
    handle = sandbox.commands.run("sleep 20", background=True, envs={"A": "1"})
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (handle.pid, "sleep 20", {"A": "1"})
    assert "sleep" in sandbox.commands.run(f"cat /proc/{handle.pid}/cmdline").stdout
    assert handle.kill()
    assert sandbox.commands.list() == []
    assert not handle.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        handle.wait()
    assert killed.value.exit_code == -1
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(handle.pid)


def test_a_command_outlives_its_client_and_takes_input(sandbox):
    first = sandbox.commands.run("sort", background=True, stdin=True)
    first.disconnect()
    handles = [sandbox.commands.connect(first.pid) for _ in range(2)]
    sandbox.commands.send_stdin(first.pid, "c\n")
    sandbox.commands.stream_input(first.pid, ["b\n", b"a\n"])
    sandbox.commands.close_stdin(first.pid)
    assert [handle.wait().stdout for handle in handles] == ["a\nb\nc\n"] * 2


def test_without_stdin_a_command_reads_nothing(sandbox):
    assert sandbox.commands.run("cat").stdout == ""
    handle = sandbox.commands.run("sleep 20", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin=True"):
        handle.send_stdin("x")


def test_long_commands_and_long_output_are_whole(sandbox):
    assert sandbox.commands.run(f"echo {'x' * 200_000} | wc -c").stdout == "200001\n"
    assert sandbox.commands.run("seq 3000000", request_timeout=60).stdout.count("\n") == 3_000_000


def test_a_terminal_takes_input_and_a_new_size(sandbox):
    handle = sandbox.pty.create(e2b.PtySize(rows=10, cols=50), envs={"A": "b"})
    sandbox.pty.resize(handle.pid, e2b.PtySize(rows=33, cols=99))
    sandbox.pty.send_stdin(handle.pid, b"echo $(stty size) $TERM $A; exit\n")
    seen = []
    assert handle.wait(on_pty=seen.append).exit_code == 0
    assert b"33 99 xterm-256color b" in b"".join(seen)
    other = sandbox.pty.create(e2b.PtySize(rows=10, cols=50))
    assert sandbox.pty.kill(other.pid)
    assert not sandbox.pty.kill(other.pid)


def test_a_killed_sandbox_ends_its_streams_and_is_not_running(sandbox):
    handle = sandbox.commands.run("sleep 20", background=True)
    assert sandbox.is_running()
    sandbox.kill()
    assert not sandbox.is_running()
    for call in (handle.wait, sandbox.commands.list, lambda: sandbox.files.read("a")):
        with pytest.raises(e2b.exceptions.SandboxNotRunningException):
            call()


def test_the_async_sdk_runs_commands_and_terminals(server):
    async def main():
        async with await e2b.AsyncSandbox.create() as sandbox:
            done = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
            assert [each.stdout for each in done] == [f"{n}\n" for n in range(20)]
            handle = await sandbox.commands.run("cat", background=True, stdin=True)
            await handle.send_stdin("typed")
            await handle.close_stdin()
            assert (await handle.wait()).stdout == "typed"
            seen = []
            terminal = await sandbox.pty.create(e2b.PtySize(rows=9, cols=70), seen.append)
            await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
            await terminal.wait()
            assert b"9 70" in b"".join(seen)

    asyncio.run(main())
