"""Bad input from inside is refused, and costs neither other sandboxes nor the host."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from leftovers import children, command_line, eventually, is_running
from servers import Recorder, Web

import ringfence

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("authority", "backend")]

API = "api.example.com"
PRELUDE = f"""
import contextlib, os, random, signal, socket, struct, time
signal.alarm(30)
socket.setdefaulttimeout(25)
random.seed(0)
port = int(os.environ["PORT"])
address = socket.gethostbyname("{API}")
host, _, number = os.environ["RINGFENCE_PROXY"].rpartition(":")
proxy = host, int(number)
name_server = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0], 53
HEAD = b"POST / HTTP/1.1\\r\\nHost: {API}\\r\\n"

def connect(to=(address, port)):
    return socket.create_connection(to)

def answer_to(data, to=(address, port)):
    '''All that comes back before the other side hangs up. If it never does, this raises.'''
    answer = b""
    with contextlib.suppress(ConnectionError), connect(to) as s:
        s.sendall(data)
        while more := s.recv(65536):
            answer += more
    return answer

def query(*labels, questions=1):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!6H", 7, 256, questions, 0, 0, 0) + name + b"\\0\\0\\1\\0\\1"
"""
GOOD_REQUEST = r"""assert answer_to(HEAD + b"Connection: close\r\n\r\n").endswith(b"hello")"""


def sandbox(server, rule="{}"):
    return ringfence.Sandbox(
        allow_hosts=[rule.format(f"{API}:{server.port}")],
        pin_hosts={API: "127.0.0.1"},
        env={"PORT": str(server.port)},
    )


def play(box, code):
    return box.run_code(PRELUDE + code).check()


def proxy_pid():
    [pid] = [pid for pid in children(os.getpid()) if "ringfence.network" in command_line(pid)]
    return pid


def mebibytes(pid, figure):
    return int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def test_malformed_queries_get_no_address_and_good_ones_still_do(http):
    code = r"""
good = query(b"api", b"example", b"com")
bad = [good[:size] for size in range(len(good))]
bad += [good[:12] + b"\xc0\x0c\0\1\0\1", query(b"api.example", b"com"), query(b"api\0", b"example", b"com")]
bad += [query(b"a" * 64), query(*[b"a" * 63] * 60), query(b"api", b"example", b"com", questions=65535)]
s = socket.socket(type=socket.SOCK_DGRAM)
for packet in bad:
    s.sendto(packet, name_server)
    s.sendto(b"ok" + good[2:], name_server)
    while (reply := s.recv(4096))[:2] != b"ok":
        assert reply[6:8] == b"\0\0", packet
    assert reply.endswith(socket.inet_aton(address))
"""
    with sandbox(http) as box:
        play(box, code)


MALFORMED = {
    "oversized headers": r'HEAD + b"X-Big: " + b"a" * 2**20 + b"\r\n\r\n"',
    "endless headers": r'HEAD + b"X-Many: a\r\n" * 100_000',
    "an endless target": r'b"GET /" + b"a" * 2**20',
    "two lengths": r'HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"',
    "a length and chunks": r'HEAD + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"',
    "a negative length": r'HEAD + b"Content-Length: -1\r\n\r\n"',
    "two hosts": r'HEAD + b"Host: other.example.com\r\n\r\n"',
    "a space before a colon": r'HEAD + b"Host : other.example.com\r\n\r\n"',
    "no hello in a handshake": r'b"\x16\3\1\0\4\2\0\0\0"',
    "a hello that overruns": r'b"\x16\3\1\0\x27\1\0\0\x23" + bytes(34) + b"\xff"',
    "an endless hello": r'(b"\x16\3\1\x40\0\1\xff\xff\xff" + bytes(2**14 - 4)) * 64',
    "empty records": r'b"\x16\3\1\0\0" * 100_000',
}


@pytest.mark.parametrize("flaw", MALFORMED)
@pytest.mark.once
def test_malformed_requests_and_hellos_never_reach_the_server(flaw):
    with Recorder() as server, sandbox(server) as box:
        play(box, r's = connect(); s.sendall(HEAD + b"\r\n"); assert s.recv(5) == b"heard"')
        server.received.clear()
        result = play(box, f"assert b'heard' not in answer_to({MALFORMED[flaw]})")
        assert server.received == b""
        assert {denial.kind for denial in result.denials} == {"network"}


@pytest.mark.once
def test_malformed_greetings_to_the_proxy_are_hung_up_on(http):
    code = r"""
for greeting in (
    b"\5\0", b"\5\1\0\5\2\0\1\x7f\0\0\1\0\1", b"\5\1\0\5\1\0\x09", b"\5\1\0\5\1\0\3\0\0\1", b"\5\1\0\5\1\0\3\2\xff\0\0\1",
    b"CONNECT api.example.com:99999 HTTP/1.1\r\nHost: a\r\n\r\n", b"CONNECT [ HTTP/1.1\r\nHost: a\r\n\r\n", b"CONNECT " + b"a" * 2**20,
):
    answer = answer_to(greeting, proxy)
    assert not answer.startswith((b"HTTP/1.1 2", b"\5\0\5\0")), greeting
"""
    with sandbox(http) as box:
        play(box, code + GOOD_REQUEST)
    assert http.connections == 1


@pytest.mark.once
def test_senders_that_never_finish_are_hung_up_on(http):
    code = r"""
slow = {connect(): HEAD + b"X-Slow: ", connect(): b"\x16\3\1\x20\0\1", connect(proxy): b"CONNECT "}
for s, start in slow.items():
    s.sendall(start)
while slow:
    time.sleep(0.2)
    for s in list(slow):
        try:
            s.send(b"a")
        except ConnectionError:
            del slow[s]
"""
    with sandbox(http) as box:
        play(box, code + GOOD_REQUEST)
    assert http.paths == ["/"]


# Each is one round of a flood. `kept` holds what stays open.
FLOODS = {
    "look-ups": "for n in range(500): udp.sendto(query(b'%d' % random.getrandbits(60), b'example', b'com'), name_server)",
    "noise": "for n in range(500): udp.sendto(random.randbytes(n), name_server)",
    "short connections": "for n in range(20): connect().close()",
    "open connections": "if len(kept) < 800: kept.append(connect()); kept[-1].send(HEAD + b'X-Big: ' + b'a' * 30_000)",
    "unread replies": "if len(kept) < 20: kept.append(connect()); kept[-1].send(b'GET /big' + HEAD[6:] + b'\\r\\n')",
}


@pytest.mark.parametrize("rule", ["{}", "{}/*"], ids=["tunnelled", "inspected"])
@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.once
def test_a_flood_leaves_others_working_and_the_proxy_as_it_was(flood, rule, http):
    code = f"""
socket.setdefaulttimeout(0.5)
udp, kept = socket.socket(type=socket.SOCK_DGRAM), []
for round in range(2000):
    with contextlib.suppress(OSError):
        {FLOODS[flood]}
    print("flooding", flush=True)
    time.sleep(0.001)
signal.pause()
"""
    with Web({"/big": bytes(2**24)}) as target, sandbox(http) as neighbour:
        play(neighbour, GOOD_REQUEST)
        pid = proxy_pid()
        memory, open_before = mebibytes(pid, "VmRSS"), descriptors(pid)
        with sandbox(target, rule) as box:
            flooder = box.spawn(["python", "-c", PRELUDE + code])
            assert "flooding" in next(flooder.output())
            for _ in range(5):
                time.sleep(0.2)
                play(neighbour, GOOD_REQUEST)
                assert mebibytes(pid, "VmRSS") < memory + 48
            flooder.kill()
            assert flooder.wait().reason == "cancelled"
        assert eventually(lambda: descriptors(pid) <= open_before)
        assert proxy_pid() == pid


def test_connections_past_the_limit_are_refused_until_some_close(http):
    code = """
kept = []
for _ in range(600):
    with contextlib.suppress(ConnectionError):
        kept.append(connect(proxy))
assert answer_to(b"", proxy) == b""
"""
    with sandbox(http) as box:
        play(box, GOOD_REQUEST)
        result = play(box, code)
        assert any("at most" in denial.fix for denial in result.denials)
        assert eventually(lambda: box.run_code(PRELUDE + GOOD_REQUEST).ok)


def test_a_killed_proxy_ends_its_connections_and_is_replaced(http):
    hold = r"""
s = connect()
s.sendall(HEAD + b"\r\n")
print(s.recv(65536), flush=True)
with contextlib.suppress(ConnectionError):
    while s.recv(65536):
        pass
"""
    with sandbox(http) as box:
        holder = box.spawn(["python", "-c", PRELUDE + hold])
        assert "200 OK" in next(holder.output())
        pid = proxy_pid()
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: is_running(pid), is_=False) is False
        assert holder.wait().ok
        play(box, GOOD_REQUEST)
    with sandbox(http) as later:
        play(later, GOOD_REQUEST)
    assert proxy_pid() != pid
