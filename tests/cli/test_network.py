"""The network's flags, and the report of what was refused."""

import json
import os
import shlex
import socket
import subprocess
import sys
import tomllib
from subprocess import PIPE

import leftovers
import pytest
from servers import Web, reserved_port

from ringfence.cli.foreground import Denials
from ringfence.result import Denial

RUN = [sys.executable, "-m", "ringfence", "run", "--workspace", "none"]
FETCH = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], timeout=20).read().decode())"
SERVE = """
import socket
servers = [socket.create_server(("127.0.0.1", port)) for port in (8000, 8001)]
print("ready", flush=True)
for server in servers:
    server.settimeout(20)
    server.accept()[0].sendall(b"%d" % server.getsockname()[1])
input()
"""


def run(*arguments, **how):
    return subprocess.run([*RUN, *arguments], input="", text=True, capture_output=True, **how)


def test_what_explain_suggests_allows_what_was_refused(tmp_path):
    with Web() as web:
        fetch = [sys.executable, "-c", FETCH, web.url("localhost")]
        allowed = run("--allow-hosts", f"localhost:{web.port}", *fetch)
        assert (allowed.stdout, allowed.stderr) == ("hello\n", "")

        pin = ["--allow-hosts", "other.example.com", "--pin-hosts", "app.example.com=127.0.0.1"]
        fetch[-1] = f"http://app.example.com:{web.port}/"
        pin += ["--allow-hosts", "app.example.com"]
        refused = run(*pin, "--explain", *fetch)
        assert (refused.returncode, len(web.requests)) == (1, 1)
        flags, lines = refused.stderr.split("add the flags:\n")[1].split("\n", 1)
        assert run(*pin, *shlex.split(flags), *fetch).stdout == "hello\n"
        (tmp_path / "policy.toml").write_text(lines.split("\n", 1)[1])
        assert run(*pin, "--policy", tmp_path / "policy.toml", *fetch).stdout == "hello\n"


def test_denials_are_listed_once_each_and_only_so_many():
    leftovers.require("curl")
    line = "for n in $(seq 15); do curl -s h$n.example.com h$n.example.com; done; true"
    *listed, rest = run("sh", "-c", line).stderr.splitlines()
    assert [text.split()[-1] for text in listed] == [f"h{n}.example.com)" for n in range(1, 11)]
    assert "and 5 more" in rest
    as_json = run("--json", "sh", "-c", line)
    assert (len(json.loads(as_json.stdout)["denials"]), as_json.stderr) == (15, "")


def test_a_hostile_target_is_escaped_and_never_suggested(capsys):
    denials = Denials()
    wanted = [
        ("read", "/a\x1b[2J\nringfence: b"),
        ("read", "/" + "x" * 5000),
        ("allow_hosts", "GET example.com/a,other.example.com"),
        ("read", "/it's $(here)"),
        ("pin_hosts", "app.example.com=127.0.0.1"),
    ]
    denials.add(Denial.fixed_by("test", value, name, value) for name, value in wanted)
    denials.report(explain=True)
    lines = capsys.readouterr().err.splitlines()
    assert all(line.isprintable() and len(line) < 1000 for line in lines)
    assert shlex.split(lines[6]) == ["--read", wanted[3][1], "--pin-hosts", wanted[4][1]]
    policy = tomllib.loads("\n".join(lines[8:]))
    assert policy == {"read": [wanted[3][1]], "pin_hosts": {"app.example.com": "127.0.0.1"}}


def test_a_secret_reaches_its_host_but_not_the_program():
    leftovers.require("curl")
    with Web() as web:
        host = f"localhost:{web.port}"
        line = f'echo "$KEY"; curl -s -H "X-Key: $KEY" {host}'
        flags = ["--allow-hosts", host, "--secrets", f"KEY={host}"]
        done = run(*flags, "sh", "-c", line, env={**os.environ, "KEY": "open-sesame"})
    assert web.requests[0].headers["X-Key"] == "open-sesame"
    assert done.stdout.endswith("\nhello") and "sesame" not in done.stdout


def test_exposed_ports_answer_at_the_addresses_that_are_printed():
    chosen = reserved_port()
    argv = [*RUN, "--expose", "8000", "--expose", f"8001:{chosen}", sys.executable, "-c", SERVE]
    with subprocess.Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        for inside in (b"8000", b"8001"):
            host, port = process.stderr.readline().split()[-1].split(":")
            with socket.create_connection((host, int(port)), timeout=20) as client:
                assert client.recv(4) == inside
        assert (host, int(port)) == ("127.0.0.1", chosen)
        assert process.communicate("\n") == ("", "")


@pytest.mark.parametrize("port", ["web", "0", "70000", "80:", "80:0", "1:2:3"])
def test_a_bad_port_is_refused_with_an_example(port):
    done = run("--expose", port, "true")
    assert done.returncode == 125
    assert "8000:9000" in done.stderr


def test_nothing_runs_if_the_hosts_port_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("--expose", f"80:{taken.getsockname()[1]}", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "can't be used" in done.stderr
