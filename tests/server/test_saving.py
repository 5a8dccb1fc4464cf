"""Calls that meet a pause or a snapshot half-way."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import serving

serving.require("e2b", "httpx")

import httpx  # noqa: E402
from e2b import Sandbox  # noqa: E402

# A save reads each package's list of files, and this one's is a pipe.
SLOW_PACKAGE = """
import os, site, sys, time
os.makedirs(info := site.getsitepackages()[0] + "/slow-1.dist-info")
os.mkfifo(info + "/RECORD")
print("ready", flush=True)
with open(info + "/RECORD", "w"):
    print("saving", flush=True)
    time.sleep(float(sys.argv[1]))
"""


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=20) as client:
        yield client
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def hold_up_saves(sandbox, seconds):
    """Returns a function that waits until a save is held up."""
    sandbox.files.write("slow.py", SLOW_PACKAGE)
    output = iter(sandbox.commands.run(f"python slow.py {seconds}", background=True))
    assert any("ready" in stdout for stdout, _, _ in output)
    return lambda: next(stdout for stdout, _, _ in output if "saving" in stdout)


def stored(server):
    return set(os.listdir(server.state / "ringfence/server/local.store")) - {"lock"}


@pytest.mark.parametrize("call", ["pause", "fork"])
def test_a_kill_does_not_wait_for_a_save(server, client, sandbox, threads, call):
    begun, one = hold_up_saves(sandbox, 30), f"/sandboxes/{sandbox.sandbox_id}"
    saving = threads.submit(client.post, f"{one}/{call}")
    begun()
    assert client.delete(one).status_code == 204
    assert saving.result().status_code == 404
    assert "killed meanwhile" in saving.result().text
    assert not stored(server)


def test_an_upload_that_a_pause_overtakes_is_not_acknowledged(client, sandbox, threads):
    begun, pausing = hold_up_saves(sandbox, 0.3), []
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}

    def body():
        yield b"early"
        assert sandbox.is_running()  # By now the upload is admitted.
        pausing.append(threads.submit(sandbox.pause))
        begun()
        yield b"late"

    assert client.post("/files?path=a", headers=headers, content=b"old").status_code == 200
    assert client.post("/files?path=a", headers=headers, content=body()).status_code == 502
    assert pausing[0].result()
    assert sandbox.connect().files.read("a") == "old"


def test_a_snapshot_lasts_for_the_sandboxes_that_are_starting_from_it(server, client, sandbox):
    sandbox.files.write("a", "kept")
    sandbox.create_snapshot("brief")
    starts = [HTTPConnection(server.url.removeprefix("http://")) for _ in range(6)]
    for start in starts:
        start.request("POST", "/sandboxes", '{"templateID": "brief"}', {"X-API-Key": server.key})
    for _ in range(2):  # After these, the server has read them.
        client.get("/healthz")
    assert client.delete("/templates/brief").status_code == 204
    for start in starts:
        with closing(start), Sandbox.connect(json.load(start.getresponse())["sandboxID"]) as made:
            assert made.files.read("a") == "kept"
    assert not stored(server)


def test_forks_that_are_starting_are_not_listed_as_paused(client, sandbox, threads):
    forking = threads.submit(client.post, f"/sandboxes/{sandbox.sandbox_id}/fork")
    paused = []
    while not forking.done():
        paused += client.get("/v2/sandboxes?state=paused").json()
    assert Sandbox.kill(forking.result().json()[0]["sandbox"]["sandboxID"])
    assert paused == []
