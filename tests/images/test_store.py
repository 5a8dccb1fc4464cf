"""The store, and `ringfence image`."""

import contextlib
import gzip
import json
import os
import pty
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import leftovers
import pytest
import sample_images
from sample_images import entry, tar, write_oci, write_saved

from ringfence import PolicyError, Unavailable, images

LAYER = tar(entry("hello", b"world"))
DIGEST = sample_images.digest(sample_images.config([LAYER]))


def listed(cli):
    return {each["digest"]: each["names"] for each in json.loads(cli("list", "--json"))["images"]}


def test_every_form_of_one_image_has_one_digest(store, tmp_path):
    oci = write_oci(tmp_path / "oci.tar", LAYER, compress=gzip.compress)
    saved = write_saved(tmp_path / "saved.tar", LAYER)
    (packed := tmp_path / "saved.tgz").write_bytes(gzip.compress(Path(saved).read_bytes()))
    (layout := tmp_path / "layout").mkdir()
    subprocess.run(["tar", "-xf", oci, "-C", layout], check=True)
    (image,) = {images.resolve(str(path)) for path in (oci, saved, packed, layout)}
    assert (image.digest, image.workdir, image.env["GREETING"]) == (DIGEST, "/app", "hello")
    assert images.resolve(DIGEST) == images.resolve(DIGEST[7:19]) == image


def test_a_folder_is_copied_again_once_it_changes(store, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "a").write_text("1")
    first = images.resolve(str(root))
    assert images.resolve(str(root)) == first
    (root / "a").write_text("22")
    assert Path(images.resolve(str(root)).root, "a").read_text() == "22"
    assert Path(first.root, "a").read_text() == "1"


def test_the_archive_for_an_engine_has_the_checked_files_and_the_settings(store, tmp_path):
    image = images.resolve(write_oci(tmp_path / "i.tar", tar(entry("su", b"x", mode=0o4755))))
    with (
        tarfile.open(image.archive()) as outer,
        tarfile.open(fileobj=outer.extractfile("layer.tar")) as layer,
    ):
        assert [(each.name, each.mode, each.uid) for each in layer] == [("su", 0o755, 0)]
    again = images.resolve(image.archive())
    assert (again.env, again.workdir) == (image.env, image.workdir)


@pytest.mark.parametrize(
    ("name", "found"), [("python3.8", None), ("python3.12", "/usr/bin/python3"), ("perl", None)]
)
def test_its_python_is_found_without_running_it(store, tmp_path, name, found):
    link = entry("usr/bin/python3", kind=tarfile.SYMTYPE, linkname=f"/opt/{name}")
    layer = tar(entry(f"opt/{name}", mode=0o755), link)
    assert images.resolve(write_oci(tmp_path / "i.tar", layer)).python() == found


def test_what_is_no_image_is_explained(store, tmp_path):
    (text := tmp_path / "text").write_text("hello")
    for image, problem in {
        str(tmp_path / "absent"): "no such archive or folder",
        str(text): "damaged, or no image",
        str(tmp_path): "own state is in that folder",
        "sha256:" + "0" * 64: "not in the store",
        "--help": "not a reference",
        "oci:/etc": "not a reference",
    }.items():
        with pytest.raises(PolicyError, match=f"^image: .*{problem}"):
            images.resolve(image)


def test_import_list_and_remove(cli, store, tmp_path):
    path = write_saved(tmp_path / "i.tar", LAYER, tags=["app:1"])
    assert cli("import", path) == f"{DIGEST}\n"
    assert json.loads(cli("import", path, "--name", "mine", "--json"))["size"] == 5
    assert listed(cli) == {DIGEST: ["app:1", "mine:latest", path]}
    assert f"{DIGEST[7:19]}     0.0 MiB  app:1" in cli("list")
    assert json.loads(cli("remove", "mine", "--json")) == {"removed": [DIGEST], "in_use": []}
    assert not list(store.glob("*/*"))
    assert "'mine' is not in the store" in cli("remove", "mine", status=125)


def test_an_archive_cannot_take_the_name_of_another_image(store, tmp_path):
    images.import_path(write_oci(tmp_path / "true.tar", LAYER), "app")
    tags = ["app:latest", f"pinned@{DIGEST}", "\x1b[2J"]
    images.import_path(write_saved(tmp_path / "false.tar", tar(entry("x")), tags=tags))
    assert images.resolve("app").digest == DIGEST
    assert len(list(store.glob("names/*"))) == 3


def test_the_files_of_an_image_in_use_stay_until_its_user_ends(cli, store, tmp_path):
    cli("import", write_oci(tmp_path / "i.tar", LAYER), "--name", "app")
    code = "from ringfence import images; print(images.resolve('app').root, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as user:
        root = Path(user.stdout.readline().strip())
        assert json.loads(cli("remove", "app", "--json"))["in_use"] == [DIGEST]
        assert listed(cli) == {}
        assert (root / "hello").read_text() == "world"
        user.communicate("\n")
    cli("list")
    assert not root.exists()


def test_many_can_import_at_once(store, tmp_path):
    path = write_oci(tmp_path / "i.tar", LAYER)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(images.import_path, [path] * 16))) == 1


def test_a_crash_leaves_no_image_and_is_cleared_up(cli, store, tmp_path):
    path = write_oci(tmp_path / "i.tar", LAYER, tar(entry("more")))
    die = "lambda step, *_: step.startswith('Unpacking layer 2') and os.kill(os.getpid(), 9)"
    code = f"import os; from ringfence import images; images.resolve({path!r}, {die})"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert list(store.glob("work/*/image/root/hello"))
    assert listed(cli) == {}


def test_a_terminal_gets_progress_bars(store, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ringfence", "image", "import"]
    command.append(write_oci(tmp_path / "i.tar", LAYER))
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert b"Unpacking layer 1 of 1" in shown


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/v2/").removeprefix("app/").partition("/")[2]
        body = self.server.contents.get(name)
        self.send_response(404 if body is None else 200)
        kind = f"{sample_images.OCI}.manifest.v1+json" if body else "application/json"
        if body is None:
            body = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(store):
    leftovers.require("skopeo")
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.contents, server.name = {"": b"{}"}, f"127.0.0.1:{server.server_port}/app"

        def publish(tag, *layers, **how):
            manifest, blobs = sample_images.blobs(layers, gzip.compress, **how)
            server.contents |= {tag: manifest, **blobs}
            return sample_images.digest(manifest)

        server.publish = publish
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_reference_is_pulled_once_unless_asked_again(registry, cli):
    pinned = registry.publish("latest", LAYER)
    assert images.resolve(registry.name).digest == DIGEST
    registry.publish("latest", tar(entry("newer")))
    assert images.resolve(f"{registry.name}:latest").digest == DIGEST
    newer = cli("pull", registry.name).strip()
    assert images.resolve(registry.name).digest == newer != DIGEST
    assert images.resolve(f"{registry.name}:latest@{pinned}").digest == DIGEST


def test_a_registrys_bad_answers_are_explained(registry, store):
    with pytest.raises(PolicyError, match=r"skopeo could not pull it .*manifest unknown"):
        images.resolve(f"{registry.name}:absent")
    registry.publish("foreign", LAYER, architecture="s390x")
    with pytest.raises(PolicyError, match="another architecture"):
        images.resolve(f"{registry.name}:foreign")
    manifest = registry.contents[registry.publish("latest", LAYER)]
    registry.contents[pinned := "sha256:" + "0" * 64] = manifest
    layer = json.loads(manifest)["layers"][0]["digest"]
    registry.contents[layer] = gzip.compress(LAYER.replace(b"world", b"WORLD"))
    for reference in (f"{registry.name}@{pinned}", registry.name):
        with pytest.raises(PolicyError, match=r"(?i)digest"):
            images.resolve(reference)
    assert not list(store.glob("roots/*"))


def test_with_nothing_to_pull_with_the_error_names_skopeo(store, monkeypatch):
    monkeypatch.setattr("ringfence.images.streams._PROGRAM_FOLDERS", "/nonexistent")
    with pytest.raises(Unavailable, match=r"^image: .*install skopeo"):
        images.resolve("127.0.0.1:1/app")
