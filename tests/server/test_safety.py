"""Keys against each other, sandboxes against the server, and clients that misbehave."""

import contextlib
import gzip
import http.server
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import servers
import serving

serving.require("e2b", "httpx")

import httpx  # noqa: E402
from e2b import AuthenticationException, RateLimitException, Sandbox, SandboxException  # noqa: E402

OTHER, SMALL = "e2b_" + "b2" * 20, "e2b_" + "c3" * 20
SPANS = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
exporter = export.ConsoleSpanExporter(out=open({!r}, "w"), formatter=lambda span: span.to_json(None) + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server whose template names a site of ours, and its own address in every way."""
    folder = tmp_path_factory.mktemp("site")
    own = servers.reserved_port()
    (folder / "keys").touch(0o600)
    (folder / "keys").write_text(
        f"other {OTHER}\nsmall {SMALL} sandboxes=1 snapshots=1 storage=100KiB lifetime=1m\n"
    )
    (folder / "sitecustomize.py").write_text(SPANS.format(str(folder / "spans")))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        port = web.server_port
        hosts = [f"{name}:{n}" for name in ("a.example.com", "b.example.com") for n in (port, own)]
        (folder / "net.toml").write_text(
            f"allow_hosts = {[*hosts, f'localhost:{own}', f'localhost:{port}']}\n"
            "[pin_hosts]\n'a.example.com' = '127.0.0.1'\n'b.example.com' = '127.0.0.1'\n"
        )
        flags = ("--port", own, "--keys", folder / "keys", "--audit", folder / "audit")
        flags += ("--template", f"net={folder}/net.toml", "--max-upload", "1MiB")
        try:
            with serving.serve(
                *flags, env=serving.NO_SPARES | {"PYTHONPATH": str(folder)}
            ) as server:
                with Sandbox.create("net", **server.options):
                    pass  # The proxy that this starts is there before the first test, and stays.
                yield SimpleNamespace(server=server, folder=folder, port=port, own=own)
        finally:
            web.shutdown()


@pytest.fixture(scope="module")
def server(site):
    with serving.pointed_at(site.server):
        yield site.server
    assert "Traceback" not in site.server.log.read_text()


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}) as client:
        yield client


def data_headers(sandbox):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}


def reached(sandbox, *places):
    """Which of these answer a request from inside."""
    program = f"""
import urllib.request
for place in {places!r}:
    try:
        urllib.request.urlopen(f"http://{{place}}/healthz", timeout=10).read()
        print(place)
    except OSError:
        pass
"""
    sandbox.files.write("reach.py", program)
    return sandbox.commands.run("python -S reach.py").stdout.split()


def test_a_wrong_key_is_refused(server):
    with pytest.raises(AuthenticationException, match="missing or wrong"):
        Sandbox.create(api_key=server.key[:-1] + "0")


def test_another_keys_sandbox_is_like_one_that_never_was(client, sandbox):
    snapshot = sandbox.create_snapshot("mine").snapshot_id
    theirs = {"X-API-Key": OTHER}

    def answers(sandbox_id, snapshot_id):
        one = f"/sandboxes/{sandbox_id}"
        calls = [("GET", one, None), ("DELETE", one, None), ("GET", f"{one}/metrics", None)]
        calls += [("POST", f"{one}/{step}", {}) for step in "connect pause resume fork".split()]
        calls += [("POST", f"{one}/timeout", {"timeout": 0}), ("POST", f"{one}/snapshots", {})]
        calls += [("PUT", f"{one}/{step}", {}) for step in ("network", "paused-retention")]
        calls += [("POST", "/v2/sandboxes", {"templateID": snapshot_id})]
        calls += [("DELETE", f"/templates/{snapshot_id}", None)]
        found = [client.request(m, path, json=body, headers=theirs) for m, path, body in calls]
        assert {each.status_code for each in found} == {404}
        return [each.text.replace(sandbox_id, "").replace(snapshot_id, "") for each in found]

    assert answers(sandbox.sandbox_id, snapshot) == answers(
        "local-" + "0" * 20, "local-" + "1" * 20
    )
    for path in ("/v2/sandboxes", "/snapshots"):
        assert len(client.get(path).json()) == 1
        assert client.get(path, headers=theirs).json() == []
    assert client.get("/metrics", headers=theirs).status_code == 403
    with Sandbox.create(api_key=OTHER) as other:
        crossed = data_headers(other) | {"E2b-Sandbox-Id": sandbox.sandbox_id}
        assert client.get("/health", headers=crossed).status_code == 502
    assert sandbox.is_running()
    assert Sandbox.delete_snapshot("mine")


def test_quotas_answer_429_and_lose_nothing(client):
    small = {"api_key": SMALL, "retries": 0}
    with pytest.raises(SandboxException, match="at most 60 seconds"):
        Sandbox.create(timeout=61, **small)
    with Sandbox.create(**small) as sandbox:
        info = sandbox.get_info()
        assert (info.end_at - info.started_at).total_seconds() == pytest.approx(60)
        full = client.post("/v2/sandboxes", headers={"X-API-Key": SMALL})
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        sandbox.commands.run("head -c 200000 /dev/urandom > big")
        with pytest.raises(RateLimitException, match="100KiB of stored files"):
            sandbox.pause()
        sandbox.files.remove("big")
        snapshot = sandbox.create_snapshot()
        with pytest.raises(RateLimitException, match="1 snapshots"):
            sandbox.pause()
        Sandbox.delete_snapshot(snapshot.snapshot_id, **small)
        assert sandbox.pause()
        Sandbox.create(**small).kill()


def test_creations_at_once_do_not_pass_a_quota(client):
    def create(_):
        return client.post("/v2/sandboxes", headers={"X-API-Key": SMALL})

    with ThreadPoolExecutor(8) as threads:
        (made,) = (each for each in threads.map(create, range(8)) if each.status_code != 429)
    assert Sandbox.kill(made.json()["sandboxID"], api_key=SMALL)


def test_no_sandbox_reaches_the_server_though_its_template_names_it(site, server):
    names = ("a.example.com", "localhost", "127.0.0.1")
    with Sandbox.create("net") as sandbox:
        elsewhere = [f"{name}:{site.port}" for name in names]
        assert reached(sandbox, *elsewhere, *(f"{name}:{site.own}" for name in names)) == elsewhere
    assert "from deny_hosts" in (site.folder / "audit").read_text()


def test_network_rules_narrow_at_creation_while_running_and_after_a_pause(site, server):
    a, b = places = [f"{name}.example.com:{site.port}" for name in "ab"]
    network = {"allow_out": ["a.example.com"], "deny_out": ["0.0.0.0/0"]}
    with Sandbox.create("net", network=network) as sandbox:
        assert reached(sandbox, *places) == [a]
        sandbox.update_network({"allow_out": ["b.example.com"]})
        with pytest.raises(SandboxException, match="403"):
            sandbox.update_network({"allow_out": ["*.example.com"]})
        assert reached(sandbox, *places) == [b]
        sandbox.pause()
        assert reached(sandbox.connect(), *places) == [b]
        sandbox.update_network({"allow_internet_access": False})
        assert reached(sandbox, *places) == []
        sandbox.update_network({"deny_out": ["b.example.com"]})
        assert reached(sandbox, *places) == [a]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"templateID": "\xff"}', 400),
        (b'{"timeout": -1}', 400),
        (b'{"timeout": 1e999}', 400),
        (b'{"confine": true}', 400),
        (b'{"envVars": {"A=": "\\u0000"}}', 400),
        (b'{"network": {"denyOut": ["no such thing"]}}', 400),
        (b'{"mcp": ' + b"[" * 100_000, 400),
        (b'{"metadata": {"a": "' + b"x" * 20_000 + b'"}}', 400),
        (b'{"templateID": "../lock"}', 404),
        (b" " * (2 << 20), 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_request_makes_nothing(client, body, status):
    refusal = client.post("/v2/sandboxes", content=body)
    assert refusal.status_code == refusal.json()["code"] == status
    assert client.get("/v2/sandboxes").json() == []


def test_too_much_is_refused_however_it_comes(client, sandbox):
    bomb, packed = gzip.compress(bytes(20 << 20)), {"Content-Encoding": "gzip"}
    endless = (b" " * 65536 for _ in range(32))
    assert client.post("/v2/sandboxes", content=endless).status_code == 413
    assert client.post("/v2/sandboxes", content=bomb, headers=packed).status_code == 415
    assert client.get("/healthz", headers={"X-Big": "x" * 40_000}).status_code in (400, 431)
    upload = data_headers(sandbox) | {"Content-Type": "application/octet-stream"}
    for content, more, status in ((b"x", {}, 200), (bytes(2 << 20), {}, 413), (bomb, packed, 413)):
        sent = client.post("/files?path=a", content=content, headers=upload | more)
        assert sent.status_code == status
    assert sandbox.commands.run("echo well").stdout == "well\n"


def test_clients_that_vanish_or_talk_nonsense_disturb_nobody(site, sandbox):
    head = f"POST /v2/sandboxes HTTP/1.1\r\nHost: a\r\nX-API-Key: {serving.KEY}\r\n"
    for sent in (head, f"{head}Content-Length: 99\r\n\r\n{{}}", "\x16\x03\x01 nonsense\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", site.own)) as connection:
            connection.sendall(sent.encode())
            connection.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(12) in (b"", b"HTTP/1.1 400")
    assert [each.sandbox_id for each in Sandbox.list().next_items()] == [sandbox.sandbox_id]


def test_logs_metrics_and_spans_name_the_holder_and_never_a_key(site, server, client):
    with Sandbox.create(api_key=OTHER) as sandbox:
        sandbox.commands.run("true")
    parent = f"00-{'7' * 32}-{'8' * 16}-01"
    client.get(f"/made-up/{sandbox.sandbox_id}", headers={"traceparent": parent})
    bearer = {"X-API-Key": "", "Authorization": f"Bearer {server.key}"}
    metrics = client.get("/metrics", headers=bearer).text
    assert 'ringfence_requests_total{route="DELETE /sandboxes/{id}",status="204"}' in metrics
    assert "ringfence_sandboxes_running 0.0" in metrics
    assert sandbox.sandbox_id not in metrics
    audit, spans = ((site.folder / name).read_text() for name in ("audit", "spans"))
    records = [json.loads(line) for line in audit.splitlines() if sandbox.sandbox_id in line]
    told = [(r["data"]["action"], r["data"]["owner"]) for r in records if r["kind"] == "server"]
    assert told == [("create", "other"), ("kill", "other")]
    assert "run" in [record["kind"] for record in records]
    (span,) = (json.loads(line) for line in spans.splitlines() if sandbox.sandbox_id in line)
    assert span["name"] == "POST /process.Process/Start"
    assert span["attributes"]["ringfence.owner"] == "other"
    assert f"0x{'7' * 32}" in spans
    for secret in (server.key, OTHER, sandbox._envd_access_token):
        assert secret not in metrics + audit + spans + server.log.read_text()
