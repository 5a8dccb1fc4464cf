"""A sandbox can use a secret, at that secret's hosts, and never see it."""

import base64
import gzip
import json
import sys
import threading
import zlib

import pytest
from leftovers import require
from servers import PATIENCE, Authority, Web, git_pages

import ringfence

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("authority", "backend")]

API, OTHER = "api.example.com", "other.example.com"
VALUE = "canary-7f3a9c51e2d84b06"
CURL = "curl -fsS --max-time 20"
BEARER = '-H "Authorization: Bearer $TOKEN"'


def sandbox(port, **fields):
    usual = {
        "allow_hosts": [f"{API}:{port}", f"{OTHER}:{port}"],
        "pin_hosts": {API: "127.0.0.1", OTHER: "127.0.0.1"},
        "secrets": {"TOKEN": ringfence.Secret([f"{API}:{port}"], VALUE)},
    }
    return ringfence.Sandbox(**usual | fields)


def seen_inside(box, command):
    """What a command printed. It comes out reversed, so that redaction can't hide a leak."""
    reverse = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()[::-1])"
    result = box.run(f"set -o pipefail; {command} | python -c '{reverse}'").check()
    return result.stdout_bytes[::-1].decode("latin-1")


def placeholder(box):
    return seen_inside(box, 'printf %s "$TOKEN"')


def credentials(server):
    return [request.headers["Authorization"] for request in server.requests]


def basic(password):
    return "Basic " + base64.b64encode(f"user:{password}".encode()).decode()


@pytest.mark.parametrize("value", [VALUE, None], ids=["given", "the host's variable"])
def test_the_sandbox_holds_a_placeholder_and_the_host_gets_the_value(value, https, monkeypatch):
    monkeypatch.setenv("TOKEN", "not the one" if value else VALUE)
    with sandbox(https.port, secrets={"TOKEN": ringfence.Secret([API], value)}) as box:
        everything = seen_inside(box, "(env; cat /proc/{$$,$PPID}/{environ,cmdline} || true)")
        assert f"TOKEN={placeholder(box)}\n" in everything
        assert VALUE not in everything
        box.run(f'{CURL} {BEARER} -H "X-Key: $TOKEN" {https.url(API)}').check()
    assert credentials(https) == [f"Bearer {VALUE}"]
    assert https.requests[0].headers["X-Key"] == VALUE


@pytest.mark.parametrize(
    ("client", "command"),
    [
        ("curl", f"{CURL} {BEARER} $URL"),
        ("urllib", "python -c \"import urllib.request as u; u.urlopen(u.Request('$URL', headers={'Authorization': 'Bearer $TOKEN'}))\""),
        ("requests", "python -c \"import requests; requests.get('$URL', headers={'Authorization': 'Bearer $TOKEN'})\""),
        ("httpx", "python -c \"import httpx; httpx.get('$URL', headers={'Authorization': 'Bearer $TOKEN'})\""),
        ("node", "node -e \"fetch('$URL', {headers: {Authorization: 'Bearer $TOKEN'}})\""),
        ("git", 'git -c "http.extraHeader=Authorization: Bearer $TOKEN" clone ${URL}project.git && grep hello project/greeting'),
    ],
    ids=lambda text: text if text.isalpha() else "unchanged",
)  # fmt: skip
def test_clients_trust_the_proxys_authority(client, command, https, tmp_path):
    require(client, "git")
    https.pages |= git_pages(tmp_path)
    with sandbox(https.port) as box:
        box.run(command, env={"URL": https.url(API)}).check()
    assert set(credentials(https)) == {f"Bearer {VALUE}"}


@pytest.mark.once
def test_basic_auth_gets_the_value_and_its_echo_does_not(https):
    https.pages["/"] = lambda exchange: exchange.reply(exchange.headers["Authorization"].encode())
    with sandbox(https.port) as box:
        echo = seen_inside(box, f'{CURL} -u "user:$TOKEN" {https.url(API)}')
        assert credentials(https) == [basic(VALUE)]
        assert echo == basic(placeholder(box))


@pytest.mark.once
def test_basic_auth_that_the_server_kept_does_not_come_back_later(https):
    https.pages["/log"] = lambda exchange: exchange.reply(credentials(https)[0].encode())
    with sandbox(https.port) as box:
        box.run(f'{CURL} -u "user:$TOKEN" {https.url(API)}').check()
        log = seen_inside(box, f"{CURL} {https.url(API, '/log')}")
    assert credentials(https)[0] == basic(VALUE)
    assert log.startswith("Basic ")
    assert log != basic(VALUE)


@pytest.mark.once
def test_a_client_that_is_slow_to_start_is_treated_like_any_other(web):
    web.pages["/"] = VALUE.encode()
    secure = f"s = ssl.create_default_context().wrap_socket(s, server_hostname='{API}')"
    with sandbox(web.port) as box:
        reply = box.run_code(
            f"import os, socket, ssl, time\ns = socket.create_connection(('{API}', {web.port})); time.sleep(0.7)\n"
            f"{secure if web.scheme == 'https' else ''}\n"
            f"s.sendall(b'GET / HTTP/1.0\\r\\nHost: {API}\\r\\nAuthorization: %b\\r\\n\\r\\n' % os.environb[b'TOKEN'])\n"
            "print(s.makefile().read()[::-1])"
        ).check()
        assert credentials(web) == [VALUE]
        assert reply.stdout[::-1].endswith(placeholder(box))


@pytest.mark.once
def test_only_headers_get_the_value(https):
    with sandbox(https.port) as box:
        box.run(f'{CURL} {BEARER} -d "$TOKEN" "{https.url(API)}?$TOKEN"').check()
        [request], stand_in = https.requests, placeholder(box)
    assert credentials(https) == [f"Bearer {VALUE}"]
    assert (request.path, request.body.decode()) == (f"/?{stand_in}", stand_in)


def test_each_secret_goes_only_to_its_own_hosts(web):
    secrets = {"TOKEN": ringfence.Secret([API], VALUE), "KEY": ringfence.Secret([OTHER], "k" * 20)}
    with sandbox(web.port, secrets=secrets) as box:
        box.run(f'{CURL} {BEARER} -H "X-Key: $KEY" {web.url(API)} {web.url(OTHER)}').check()
        assert credentials(web) == [f"Bearer {VALUE}", f"Bearer {placeholder(box)}"]
    assert [request.headers["X-Key"] == "k" * 20 for request in web.requests] == [False, True]


@pytest.mark.parametrize(("dialled", "named"), [(API, OTHER), (OTHER, API)])
@pytest.mark.once
def test_a_host_header_can_not_steer_the_value_elsewhere(dialled, named, web):
    with sandbox(web.port) as box:
        box.run(f"{CURL} {BEARER} {web.url(API)}").check()
        box.run(f"{CURL} {BEARER} {web.url(dialled)} -H 'Host: {named}:{web.port}'")
    assert credentials(web)[0] == f"Bearer {VALUE}"
    assert f"Bearer {VALUE}" not in credentials(web)[1:]


@pytest.mark.once
def test_a_secret_does_not_allow_its_host(https):
    fetch = f"{CURL} {BEARER} {https.url(API)}"
    with sandbox(https.port) as box:
        box.run(fetch).check()
    with sandbox(https.port, allow_hosts=[f"{OTHER}:{https.port}"]) as box:
        assert any(API in denial.target for denial in box.run(fetch).denials)
    assert https.connections == 1


@pytest.mark.parametrize(("address", "sent"), [("127.0.0.1", True), ("198.51.100.7", False)])
@pytest.mark.once
def test_without_tls_the_value_goes_only_to_loopback(address, sent):
    with Web(host=address) as web, sandbox(web.port, pin_hosts={API: address}) as box:
        box.run(f"{CURL} {web.url(API)}").check()
        box.run(f"{CURL} {BEARER} {web.url(API)}")
        assert (f"Bearer {VALUE}" in credentials(web)) == sent


@pytest.mark.parametrize("flaw", [None, "another name", "expired", "another authority"])
@pytest.mark.once
def test_the_value_goes_only_to_a_server_that_proves_its_name(flaw, authority, tmp_path):
    signer = Authority(tmp_path) if flaw == "another authority" else authority
    tls = signer.context(
        OTHER if flaw == "another name" else API, days_left=-1 if flaw == "expired" else 1
    )
    with (
        Web(host="198.51.100.7", tls=tls) as web,
        sandbox(web.port, pin_hosts={API: "198.51.100.7"}) as box,
    ):
        result = box.run(f"{CURL} --insecure {BEARER} {web.url(API)}")
        assert web.connections > 0
        assert (result.ok, credentials(web)) == (
            (False, []) if flaw else (True, [f"Bearer {VALUE}"])
        )


TEXT = f"before {VALUE} after".encode()
BYTES = [bytes([byte]) for byte in TEXT]


def until_closed(exchange):
    exchange.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + TEXT)
    exchange.close_connection = True


REFLECTIONS = {
    "whole": TEXT,
    "split": lambda exchange: exchange.stream(BYTES),
    "until closed": until_closed,
    "gzip": lambda exchange: exchange.reply(gzip.compress(TEXT), {"Content-Encoding": "gzip"}),
    "deflate": lambda exchange: exchange.reply(
        zlib.compress(TEXT), {"Content-Encoding": "deflate"}
    ),
    "split gzip": lambda exchange: exchange.stream(
        (bytes([byte]) for byte in gzip.compress(TEXT)), {"Content-Encoding": "gzip"}
    ),
}


@pytest.mark.parametrize("how", REFLECTIONS)
@pytest.mark.once
def test_the_value_in_a_reply_becomes_the_placeholder(how, https):
    https.pages["/"] = REFLECTIONS[how]
    with sandbox(https.port) as box:
        body = seen_inside(box, f"{CURL} --compressed {BEARER} {https.url(API)}")
        assert body == f"before {placeholder(box)} after"


@pytest.mark.once
def test_the_value_in_a_replys_head_or_trailer_does_not_get_in(https):
    reply = f"HTTP/1.1 200 {VALUE}\r\nX-Echo: {VALUE}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Late: {VALUE}\r\n\r\n"
    https.pages["/"] = lambda exchange: exchange.wfile.write(reply.encode())
    with sandbox(https.port) as box:
        head = seen_inside(box, f"{CURL} -D - {BEARER} {https.url(API)}")
        assert f"X-Echo: {placeholder(box)}\r\n" in head
        assert VALUE not in head


@pytest.mark.once
def test_a_reply_that_ends_like_the_start_of_the_value_is_whole(https):
    https.pages["/"] = lambda exchange: exchange.stream([b"a ", VALUE[:8].encode()])
    with sandbox(https.port) as box:
        assert seen_inside(box, f"{CURL} {https.url(API)}") == f"a {VALUE[:8]}"


@pytest.mark.once
def test_a_streamed_reply_arrives_before_it_ends(https):
    first_was_seen, waits = threading.Event(), []

    def events():
        yield b"data: one\n\n"
        waits.append(first_was_seen.wait(PATIENCE / 2))
        yield b"data: two\n\n"

    https.pages["/"] = lambda exchange: exchange.stream(events())
    with sandbox(https.port) as box:
        result = box.run(
            f"{CURL} --no-buffer {BEARER} {https.url(API)}",
            on_output=lambda _, text: "one" in text and first_was_seen.set(),
        )
    assert (result.stdout, waits) == ("data: one\n\ndata: two\n\n", [True])


@pytest.mark.once
def test_a_websocket_passes_with_the_value_in_its_handshake(authority):
    require("websockets")
    from websockets.sync.server import serve

    heard = []

    def echo(connection):
        heard.append(connection.request.headers["Authorization"])
        for message in connection:
            connection.send(message.upper())

    with serve(echo, "127.0.0.1", 0, ssl=authority.context(API)) as server:
        threading.Thread(target=server.serve_forever).start()
        port = server.socket.getsockname()[1]
        with sandbox(port) as box:
            box.run_code(
                "import os; from websockets.sync.client import connect\n"
                f"with connect('wss://{API}:{port}', additional_headers={{'Authorization': 'Bearer ' + os.environ['TOKEN']}}) as ws:\n"
                "    for text in ('a', 'b' * 200_000, 'c'): ws.send(text); assert ws.recv(20) == text.upper()"
            ).check()
    assert heard == [f"Bearer {VALUE}"]


@pytest.mark.parametrize("why", ["a secret", "a request rule"])
@pytest.mark.once
def test_tls_is_opened_only_for_hosts_that_need_it(why, https):
    ruled = {"secrets": {}, "allow_hosts": [f"GET {API}:{https.port}/*", f"{OTHER}:{https.port}"]}
    with sandbox(https.port, **({} if why == "a secret" else ruled)) as box:
        signers = box.run_code(
            f"import socket, ssl\nfor name in '{API}', '{OTHER}':\n"
            f"    s = ssl.create_default_context().wrap_socket(socket.create_connection((name, {https.port})), server_hostname=name)\n"
            "    print(s.getpeercert()['issuer'])"
        ).check()
    assert ["Test authority" in line for line in signers.stdout.splitlines()] == [False, True]


def test_the_authoritys_certificate_is_inside_and_no_key_is(https):
    # Installed software comes with test keys of its own.
    skipped = ["/proc", "/sys", "/usr", sys.prefix, sys.base_prefix]
    search = f"""
import itertools, json, os, re
found = {{"CERTIFICATE": [], "PRIVATE KEY": []}}
own = os.path.dirname(os.environ["SSL_CERT_FILE"])  # With no mounts, no listing leads there.
for folder, folders, names in itertools.chain(os.walk("/"), os.walk(own)):
    folders[:] = [name for name in folders if os.path.join(folder, name) not in {skipped}]
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            try:
                text = open(path, encoding="latin-1").read(2**20)
            except PermissionError:  # access(2) doesn't ask Landlock.
                continue
            for kind in found:
                if re.search(kind + r"-----\\s+[\\w+/]{{60}}", text):
                    found[kind].append(path)
print(json.dumps([os.environ["SSL_CERT_FILE"], found]))
"""
    with sandbox(https.port) as box:
        box.run(f"{CURL} {BEARER} {https.url(API)}").check()
        bundle, found = json.loads(box.run_code(search).check().stdout)
        assert "PRIVATE KEY" not in seen_inside(box, "env")
    assert bundle in found["CERTIFICATE"]
    assert found["PRIVATE KEY"] == []
