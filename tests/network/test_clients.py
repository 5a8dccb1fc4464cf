"""Real clients, unchanged, reach the hosts that are allowed and no others."""

import contextlib
import io
import os
import socket
import threading
import zipfile
from pathlib import Path

import pytest
from leftovers import require
from matrix import time_for
from servers import Recorder, Server, Web, git_pages, postgresql

import ringfence

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("authority", "backend")]

API, OTHER = "api.example.com", "other.example.com"
PINS = {API: "127.0.0.1", OTHER: "127.0.0.1"}
CURL = "curl -fsS --max-time 20"

# Java has a store of its own, so it is told whom to trust.
JAVA = """
import java.net.http.*;
import javax.net.ssl.*;

class Fetch {
    public static void main(String[] words) throws Exception {
        var store = java.security.KeyStore.getInstance("JKS");
        store.load(null, null);
        var reader = java.security.cert.CertificateFactory.getInstance("X.509");
        store.setCertificateEntry("test", reader.generateCertificate(new java.io.FileInputStream("authority.pem")));
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(store);
        var tls = SSLContext.getInstance("TLS");
        tls.init(null, trust.getTrustManagers(), null);
        var request = HttpRequest.newBuilder(java.net.URI.create(words[0])).build();
        System.out.print(HttpClient.newBuilder().sslContext(tls).build().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
CLIENTS = {
    "curl": f"{CURL} $URL",
    "urllib": "python -c \"import urllib.request as u; print(u.urlopen('$URL').read().decode(), end='')\"",
    "requests": "python -c \"import requests; print(requests.get('$URL').text, end='')\"",
    "httpx": "python -c \"import httpx; print(httpx.get('$URL').text, end='')\"",
    "node": "node -e 'fetch(process.env.URL).then(r => r.text()).then(t => process.stdout.write(t))'",
}


def run(command, *allowed, **fields):
    return ringfence.run(command, **{"allow_hosts": allowed, "pin_hosts": PINS, **fields})


def python(code):
    return ["python", "-c", f"import socket, ssl\nsocket.setdefaulttimeout(20)\n{code}"]


def assert_says(result, text):
    assert (result.stdout, result.ok, list(result.denials)) == (text, True, []), result.stderr


def assert_refused(result, target):
    assert result.reason == "exited"
    assert not result.ok
    assert [d for d in result.denials if d.kind == "network" and target in d.target and d.fix], (
        result.denials
    )


def assert_works_only_when_allowed(command, port, connections, **fields):
    assert_says(run(command, f"{API}:{port}", **fields), "hello")
    before = connections()
    assert_refused(run(command, f"{OTHER}:{port}", **fields), API)
    assert connections() == before > 0


def assert_client_works_only_when_allowed(client, web):
    require(client)
    env = {"URL": web.url(API)}
    assert_works_only_when_allowed(CLIENTS[client], web.port, lambda: web.connections, env=env)


@pytest.mark.parametrize("client", ["curl", "urllib", "node"])
def test_a_client_works_only_when_allowed(client, web):
    assert_client_works_only_when_allowed(client, web)


@pytest.mark.once
@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_a_python_library_works_only_when_allowed(client, web):
    assert_client_works_only_when_allowed(client, web)


def test_java_works_only_when_allowed(https, authority):
    require("javac")
    assert_works_only_when_allowed(
        ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "Fetch.java", https.url(API)],
        https.port,
        lambda: https.connections,
        files={"Fetch.java": JAVA, "authority.pem": authority.path},
        memory="1GiB",
    )


def test_git_clones_only_when_allowed(https, tmp_path):
    require("git")
    https.pages |= git_pages(tmp_path)
    clone = f"git clone -q {https.url(API, '/project.git')} && cat project/greeting"
    assert_works_only_when_allowed(clone, https.port, lambda: https.connections)


@pytest.mark.timeout(600)
def test_pip_installs_only_when_allowed(https, backend):
    wheel, name = io.BytesIO(), "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "print('hello', end='')")
        for file, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"greeting-1.0.dist-info/{file}", text)
    https.pages[f"/{name}"] = wheel.getvalue()
    https.pages["/simple/greeting/"] = lambda exchange: exchange.reply(
        f'<!DOCTYPE html><a href="/{name}">{name}</a>'.encode(), {"Content-Type": "text/html"}
    )
    install = f"pip install -q --disable-pip-version-check --retries 0 -i {https.url(API, '/simple')} greeting"
    assert_works_only_when_allowed(
        f"{install} && python -c 'import greeting'",
        https.port,
        lambda: https.connections,
        env={"PIP_CONFIG_FILE": os.devnull},
        **time_for(backend),
    )


def test_psql_connects_only_when_allowed():
    require("psql", "pg_ctlcluster")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    with postgresql(programs) as (port, connections):
        query = f"psql -h {API} -p {port} -U test -At -c \"select 'hello'\" -o row postgres && printf %s $(cat row)"
        assert_works_only_when_allowed(query, port, connections)


def test_a_server_that_speaks_first_is_heard():
    def greet(peer):
        peer.sendall(b"hel")
        peer.sendall(peer.recv(2))

    with Server(greet) as server:
        client = python(
            f"s = socket.create_connection(('{API}', {server.port}))\n"
            "first = s.recv(3); s.sendall(b'lo'); print((first + s.recv(2)).decode(), end='')"
        )
        assert_works_only_when_allowed(client, server.port, lambda: server.connections)


@pytest.mark.parametrize("size", [0, 2, 3_000_000])
def test_a_reply_arrives_after_the_client_has_shut_its_half(size):
    with Server(lambda peer: peer.sendall(b"%d" % len(peer.makefile("rb").read()))) as server:
        client = python(
            f"s = socket.create_connection(('{API}', {server.port}))\n"
            f"s.sendall(bytes({size})); s.shutdown(socket.SHUT_WR); print(s.makefile().read())"
        )
        assert_says(run(client, f"{API}:{server.port}"), f"{size}\n")


def test_a_name_may_stand_for_an_ipv6_address():
    with Web(host="::1") as web:
        fetch = f"{CURL} {web.url(API)}"
        pins = dict.fromkeys(PINS, "::1")
        assert_works_only_when_allowed(fetch, web.port, lambda: web.connections, pin_hosts=pins)


@pytest.mark.parametrize(
    ("host", "rule", "address"),
    [
        ("localhost", "localhost", "127.0.0.1"),
        ("127.0.0.1", "localhost", "127.0.0.1"),
        ("[::1]", "[::1]", "::1"),
        ("198.51.100.7", "198.51.100.7", "198.51.100.7"),
        ("198.51.100.7", "198.51.100.0/24", "198.51.100.7"),
    ],
)
def test_a_rule_for_an_address_opens_one_port_of_it(host, rule, address):
    with Web(host=address) as opened, Web(host=address) as closed:
        assert_says(run(f"{CURL} {opened.url(host)}", f"{rule}:{opened.port}"), "hello")
        could_not_connect = 7
        result = run(f"{CURL} {closed.url(host)}", f"{rule}:{opened.port}")
        assert (result.exit_code, closed.connections) == (could_not_connect, 0)


@pytest.mark.parametrize("how", ["--proxytunnel -x http", "-x http", "-x socks5h"])
def test_a_client_may_name_the_proxy(how, web):
    fetch = f"{CURL} {how}://$RINGFENCE_PROXY {web.url(API)}"
    assert_works_only_when_allowed(fetch, web.port, lambda: web.connections)


@pytest.mark.parametrize("how", ["--proxytunnel -x http", "-x socks5h"])
def test_naming_the_proxy_opens_no_other_port_or_address(how, http):
    fetch, rule = f"{CURL} {how}://$RINGFENCE_PROXY", f"{API}:{http.port}"
    assert_says(run(f"{fetch} {http.url(API)}", rule), "hello")
    with Web() as closed:
        assert_refused(run(f"{fetch} {closed.url(API)}", rule), f"{API}:{closed.port}")
        assert_refused(run(f"{fetch} {http.url('127.0.0.1')}", rule), f":{http.port}")
        assert (http.connections, closed.connections) == (1, 0)


@pytest.mark.once
def test_a_kept_connection_to_the_proxy_takes_each_request_to_its_own_host(http):
    with Web({"/": b" again"}) as second:
        fetch = f"{CURL} -x http://$RINGFENCE_PROXY {http.url(API)} {second.url(OTHER)}"
        result = run(fetch, f"{API}:{http.port}", f"{OTHER}:{http.port}", f"{OTHER}:{second.port}")
        assert_says(result, "hello again")


@pytest.mark.once
def test_a_kept_connection_may_switch_protocols(http):
    def switch(exchange):
        exchange.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
        exchange.wfile.write(exchange.rfile.read(2))
        exchange.close_connection = True

    http.pages["/switch"] = switch
    client = python(
        f"import http.client; c = http.client.HTTPConnection('{API}', {http.port})\n"
        "c.request('GET', '/'); c.getresponse().read()\n"
        "c.request('GET', '/switch', headers={'Connection': 'Upgrade', 'Upgrade': 'echo'}); c.getresponse()\n"
        "c.sock.sendall(b'\\x81\\0'); print(c.sock.recv(2).hex())"
    )
    assert_says(run(client, f"{API}:{http.port}"), "8100\n")


def test_only_allowed_names_resolve():
    look_up = python(f"socket.getaddrinfo('{OTHER}', 443)")
    assert_says(run(look_up, OTHER), "")
    result = run(look_up, API)
    assert_refused(result, OTHER)
    assert "gaierror" in result.stderr


def test_the_host_header_must_be_allowed_too(http):
    fetch = f"{CURL} {http.url(API)} -H 'Host: {OTHER}:{http.port}'"
    assert_says(run(fetch, f"{API}:{http.port}", f"{OTHER}:{http.port}"), "hello")
    assert_refused(run(fetch, f"{API}:{http.port}"), OTHER)
    assert len(http.requests) == 1


@pytest.mark.once
def test_the_host_header_is_checked_again_on_a_kept_connection(http):
    fetch = f"{CURL} {http.url(API, '/first')} --next -fsS {http.url(API, '/second')} -w %{{num_connects}} -H 'Host: {OTHER}:{http.port}'"
    assert_says(run(fetch, f"{API}:{http.port}", f"{OTHER}:{http.port}"), "hellohello0")
    assert_refused(run(fetch, f"{API}:{http.port}"), OTHER)
    assert http.paths == ["/first", "/second", "/first"]


@pytest.mark.parametrize(
    "send",
    [
        "s.sendall(first)",
        "s.sendall(first[:1]); time.sleep(0.5); s.sendall(first[1:])",
        "time.sleep(1); s.sendall(first)",
    ],
    ids=["whole", "split", "late"],
)
@pytest.mark.parametrize(
    "first",
    [
        f"first = b'GET / HTTP/1.1\\r\\nHost: {OTHER}:%d\\r\\n\\r\\n' % port",
        f"out = ssl.MemoryBIO(); tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname='{OTHER}')\n"
        "try: tls.do_handshake()\nexcept ssl.SSLWantReadError: first = out.read()",
    ],
    ids=["Host", "SNI"],
)
@pytest.mark.once
def test_the_name_is_checked_however_the_first_bytes_arrive(first, send):
    with Recorder() as server:
        client = python(
            f"import time; port = {server.port}\n{first}\ns = socket.create_connection(('{API}', port))\n{send}\n"
            "import contextlib\nwith contextlib.suppress(OSError): s.shutdown(socket.SHUT_WR); s.makefile('rb').read()"
        )
        assert_says(run(client, f"{API}:{server.port}", f"{OTHER}:{server.port}"), "")
        assert OTHER.encode() in server.received
        server.received.clear()
        denials = run(client, f"{API}:{server.port}").denials
        assert [denial.target for denial in denials] == [f"{OTHER}:{server.port}"]
        assert OTHER.encode() not in server.received


@pytest.mark.parametrize(
    "disguise",
    [r"b'\x16\2' + hello[2:]", r"b'\x15\3\1\0\2\1\x5a' + hello"],
    ids=["an odd version", "a warning first"],
)
@pytest.mark.once
def test_a_hello_that_a_lenient_server_would_take_is_checked_too(disguise):
    with Recorder() as server:
        client = (
            f"out = ssl.MemoryBIO(); tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname='{OTHER}')\n"
            "try: tls.do_handshake()\nexcept ssl.SSLWantReadError: hello = out.read()\n"
            f"s = socket.create_connection(('{API}', {server.port})); s.sendall({{}}); assert s.recv(5) == b'heard'"
        )
        both = f"{API}:{server.port}", f"{OTHER}:{server.port}"
        assert_says(run(python(client.format("hello")), *both), "")
        server.received.clear()
        assert_refused(run(python(client.format(disguise)), both[0]), "example.com")
        assert server.received == b""


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/items"),
        ("GET", "/v2/items"),
        ("GET", "/v1/../admin"),
        ("GET", "/v1/%2e%2e/admin"),
    ],
)
@pytest.mark.once
def test_a_request_rule_allows_only_its_method_and_paths(method, path, web):
    rule = f"GET {API}:{web.port}/v1/*"
    first = f"{CURL} {web.url(API, '/v1/items?page=2')}"
    both = f"{first} --next -fsS --path-as-is -X {method} {web.url(API, path)}"
    assert_says(run(both, f"{API}:{web.port}"), "hellohello")
    web.requests.clear()
    result = run(both, rule)
    assert_refused(result, API)
    assert (result.stdout, web.paths) == ("hello", ["/v1/items?page=2"])


@pytest.mark.parametrize(
    "denied",
    [API, "API.example.com.:{port}", "*.example.com", "127.0.0.0/8", "GET " + API + ":{port}/*"],
)
@pytest.mark.once
def test_deny_wins(denied, https):
    fetch, rule = f"{CURL} {https.url(API)}", f"{API}:{https.port}"
    assert_says(run(fetch, rule), "hello")
    assert_refused(run(fetch, rule, deny_hosts=[denied.format(port=https.port)]), API)
    assert len(https.requests) == 1


def test_host_network_is_the_hosts_own(http):
    fetch, could_not_connect = f"{CURL} {http.url('127.0.0.1')}", 7
    assert_says(ringfence.run(fetch, host_network=True), "hello")
    assert ringfence.run(fetch).exit_code == could_not_connect
    assert http.connections == 1


@pytest.mark.parametrize("way", ["{url}big", "--data-binary @part {url}"], ids=["down", "up"])
@pytest.mark.once
def test_bandwidth_is_shared_by_all_connections_and_loses_nothing(way, http):
    part = http.pages["/big"] = os.urandom(150_000)
    fetch = f"for n in 1 2 3 4; do {CURL} -o $n {way.format(url=http.url(API))} & done; wait"
    result = run(
        fetch, f"{API}:{http.port}", bandwidth=200_000, files={"part": part}, collect=["[1-4]"]
    )
    moved = [*result.files.values(), *(request.body for request in http.requests)]
    assert moved.count(part) == 4
    assert result.usage.wall_time > 1.5  # Only a floor, which a slow machine can't break.


@pytest.mark.once
def test_the_callers_own_proxy_is_used_unless_it_is_excepted(https, monkeypatch):
    asked = []

    def pour(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def tunnel(peer):
        asked.append(peer.recv(2**16).split()[:2])
        with socket.create_connection(("127.0.0.1", https.port), timeout=20) as onward:
            peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pour, args=[peer, onward]).start()
            pour(onward, peer)

    # This namespace has no route to the address, so only the proxy can answer for it.
    fetch, rule, far = f"{CURL} {https.url(API)}", f"{API}:{https.port}", {API: "203.0.113.9"}
    with Server(tunnel) as upstream:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{upstream.port}")
        assert_says(run(fetch, rule, pin_hosts=far), "hello")
        assert asked == [[b"CONNECT", b"203.0.113.9:%d" % https.port]]
        assert_says(run(fetch, rule), "hello")  # Loopback is never sent there.
        assert_refused(run(fetch, OTHER, pin_hosts=far), API)
        monkeypatch.setenv("NO_PROXY", ".example.com")
        assert not run(fetch, rule, pin_hosts=far).ok
        assert (upstream.connections, len(https.requests)) == (1, 2)
