"""Starting, stopping and crashing; TLS; and the limits on connections."""

import asyncio
import contextlib
import ipaddress
import os
import resource
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import leftovers
import pytest
import serving

serving.require("e2b", "httpx", "starlette", "uvicorn")

import httpx  # noqa: E402
from e2b import Sandbox  # noqa: E402

from ringfence import Policy, PolicyError  # noqa: E402
from ringfence.network.rules import Refused, Rules  # noqa: E402
from ringfence.server import http, listener  # noqa: E402
from ringfence.server.e2b import templates  # noqa: E402
from ringfence.server.e2b.schemas import Network  # noqa: E402
from ringfence.server.http import HttpError  # noqa: E402


def template(at="127.0.0.1", port=3000, **fields):
    return templates.Template("t", Policy(**fields), (ipaddress.ip_address(at), port))


def test_what_is_stored_survives_a_stop_and_a_crash(tmp_path):
    store = tmp_path / "ringfence/server/local.store"
    with serving.serve("--grace", "0", state=tmp_path) as server, serving.pointed_at(server):
        pausing = Sandbox.create(lifecycle={"on_timeout": "pause"}, envs={"A": "1"})
        pausing.files.write("a", "kept")
        pausing.create_snapshot("ready")
        Sandbox.create().commands.run("sleep 30", background=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log.read_text()
    with serving.serve(state=tmp_path) as server, serving.pointed_at(server):
        assert [each.sandbox_id for each in Sandbox.list().next_items()] == [pausing.sandbox_id]
        Sandbox.create(lifecycle={"paused_retention": 0}).pause()
        Sandbox.create("ready").commands.run("sleep 30", background=True)
        server.process.kill()
    (store / ".ringfence-half-written").touch()
    (store / "local-unrecorded.tar.gz").touch()
    (store / "local-newer.json").write_text('{"version": 2}')
    with serving.serve(state=tmp_path) as server, serving.pointed_at(server):
        assert "local-newer.json is damaged or of another version" in server.log.read_text()
        with Sandbox.connect(pausing.sandbox_id) as resumed:
            assert resumed.commands.run("cat a; echo $A").stdout == "kept1\n"
        assert Sandbox.list().next_items() == []
        assert Sandbox.delete_snapshot("ready")
        assert "give this one a --name" in refusal(env={"XDG_STATE_HOME": str(tmp_path)})
    assert sorted(os.listdir(store)) == ["local-newer.json", "lock"]


def refusal(*flags, env=(), before=""):
    program = f"{before}\nfrom ringfence.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "serve", "--port", "0", *map(str, flags)],
        env=os.environ | {"RINGFENCE_API_KEY": serving.KEY} | dict(env),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 125
    return done.stderr


def test_a_missing_extra_names_the_command_that_installs_it():
    hidden = "import sys; sys.modules['uvicorn'] = None"
    assert ' "starlette>=' in refusal(before=hidden)


def test_a_template_that_exposes_the_server_is_refused(tmp_path):
    (tmp_path / "keys").write_text("secret")

    def check_templates(**fields):
        return asyncio.run(
            templates.check_templates({"t": template(**fields)}, [f"{tmp_path}/keys"])
        )

    assert check_templates(read=[tmp_path], hide=[tmp_path]) == []
    for fields, cause in (
        ({"read": [tmp_path]}, "a sandbox could read"),
        (
            {"backend": "none", **dict.fromkeys(("memory", "disk", "processes"))},
            "doesn't confine its network",
        ),
        ({"host_network": True}, "could reach this server"),
        ({"pass_env": ["RINGFENCE_API_KEY"]}, "gives RINGFENCE_API_KEY away"),
        ({"at": "0.0.0.0", "port": 443, "allow_hosts": ["example.com"]}, "give --host one"),
    ):
        with pytest.raises(PolicyError, match=cause):
            check_templates(**fields)


@pytest.mark.parametrize(("at", "own"), [("0.0.0.0", "10.0.0.5"), ("10.0.0.5",) * 2, ("::1",) * 2])
def test_no_name_leads_to_the_servers_address(at, own):
    allowed, address = ["example.com:3000", "example.com:3001"], ipaddress.ip_address(own)
    policy = template(at, allow_hosts=allowed).policy
    rules = Rules(policy.allow_hosts, policy.deny_hosts, {"example.com": own})

    def decide(port):
        rules.check_target("example.com", port)
        rules.check_address("example.com", port, address)

    decide(3001)
    with pytest.raises(Refused, match="deny_hosts"):
        decide(3000)


def test_naming_a_host_opens_nothing_that_a_wildcard_did_not():
    anywhere = template(allow_hosts=["*"])
    only, _ = anywhere.narrowing(Network(["inner.example.com", "8.8.8.0/24"]))
    rules = Rules(["*"], [], {}, only)
    rules.check_target("inner.example.com", 443)
    with pytest.raises(Refused):
        rules.check_address("inner.example.com", 443, ipaddress.ip_address("10.0.0.5"))
    for more in ("10.0.0.0/8", "localhost", "169.254.169.254", "example.com:22"):
        with pytest.raises(HttpError, match="only narrow"):
            anywhere.narrowing(Network([more]))


def test_tls_with_client_certificates(tmp_path):
    leftovers.require("openssl")
    pem = tmp_path / "both.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    trusting, known = (ssl.create_default_context(cafile=pem) for _ in range(2))
    known.load_cert_chain(pem)
    with serving.serve("--tls-cert", pem, "--tls-client-ca", pem) as server:
        assert server.url.startswith("https://127.0.0.1:")
        assert httpx.get(f"{server.url}/healthz", verify=known).json() == {"status": "ok"}
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/healthz", verify=trusting)


def test_two_hundred_sandboxes_at_once_from_a_low_limit_on_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            server = stack.enter_context(serving.serve())
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        threads = stack.enter_context(ThreadPoolExecutor(50))
        create = lambda n: Sandbox.create(envs={"N": str(n)}, **server.options)  # noqa: E731
        made = list(threads.map(create, range(200)))
        answers = threads.map(lambda sandbox: sandbox.commands.run("echo $N").stdout, made)
        assert list(map(int, answers)) == list(range(200))


@pytest.mark.timing
def test_slow_and_silent_clients_are_cut_off(monkeypatch):
    import uvicorn
    from starlette.requests import Request
    from starlette.responses import Response

    async def app(scope, receive, send):
        try:
            await http.read_body(Request(scope, receive))
            response = Response(bytes(int(scope["path"][1:])))
        except HttpError as error:
            response = Response(status_code=error.status)
        await response(scope, receive, send)

    async def check(bound):
        config = uvicorn.Config(app, http=listener.Connection, lifespan="off", log_config=None)
        server = uvicorn.Server(config)
        serving_task = asyncio.create_task(server.serve([bound]))

        async def cut_off(sent):
            with socket.create_connection(bound.getsockname()) as client:
                client.sendall(sent)
                while not server.server_state.connections:
                    await asyncio.sleep(0.005)
                while server.server_state.connections:
                    await asyncio.sleep(0.005)
                return client.recv(12)

        head = b"POST /%d HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
        assert await cut_off(head % 0) == b""
        assert await cut_off(head % 0 + b"Content-Length: 9\r\n\r\n") == b"HTTP/1.1 408"
        assert await cut_off(head % (32 << 20) + b"\r\n") == b"HTTP/1.1 200"
        monkeypatch.setattr(listener, "HEAD_TIME", 60)
        monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
        clients = [await asyncio.open_connection(*bound.getsockname()) for _ in range(3)]
        clients[2][1].write(head % 0 + b"\r\n")
        assert (await clients[2][0].read()).startswith(b"HTTP/1.1 200")
        assert await clients[0][0].read() == b""
        for _, writer in clients:
            writer.close()
        server.should_exit = True
        await serving_task

    monkeypatch.setattr(listener, "HEAD_TIME", 0.3)
    monkeypatch.setattr(listener, "UNREAD_TIME", 0.1)
    monkeypatch.setattr(http, "BODY_TIMEOUT", 0.1)
    with listener.listen("127.0.0.1", 0) as bound:
        asyncio.run(asyncio.wait_for(check(bound), 30))
