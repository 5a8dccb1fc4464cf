"""Kernels get into the store, and bad ones get a clear error. No machine is started."""

import json
import lzma
import os
import subprocess
import sys

import pytest

from ringfence import Policy, PolicyError, Unavailable
from ringfence.backends.vm import blueprint, kernels, monitor, store


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv(kernels.SETTING, raising=False)


def unpack(top, release, modules):
    """A kernel's package, whose `modules` are names with those that each depends on."""
    folder = top / "lib/modules" / release
    folder.mkdir(parents=True)
    (top / "boot").mkdir(exist_ok=True)
    (top / f"boot/vmlinuz-{release}").write_text(release)
    (folder / "modules.builtin").write_text("kernel/drivers/virtio/virtio_pci.ko\n")
    for name, needs in modules.items():
        (folder / f"{name}.ko.xz").write_bytes(lzma.compress(f"\0depends={needs}\0".encode()))
    return str(top)


def test_the_newest_kernel_is_taken_with_its_modules_in_order(tmp_path):
    unpack(tmp_path, "6.9.0", {})
    unpack(tmp_path, "6.12.0", {"9p": "9pnet,netfs", "9pnet": "netfs", "netfs": "", "nfs": ""})
    command = [sys.executable, "-m", "ringfence", "image", "vm", tmp_path, "--no-boot", "--json"]
    assert json.loads(subprocess.check_output(command))["kernel"] == "6.12.0"
    assert list(kernels.current().modules(["9p", "nfs"])) == ["netfs", "9pnet", "9p"]


def test_the_store_keeps_only_the_last_few(tmp_path):
    for number in range(store.KEPT + 2):
        kernels.prepare(unpack(tmp_path / str(number), f"6.{number}", {}))
    assert len(store.entries("kernels")) == store.KEPT


def test_a_folder_with_no_kernel_is_refused(tmp_path):
    with pytest.raises(Unavailable, match="no kernel for the guest in"):
        kernels.prepare(str(tmp_path))


def test_a_damaged_module_leaves_nothing_in_the_store(tmp_path):
    unpack(tmp_path, "6.1", {})
    (tmp_path / "lib/modules/6.1/9p.ko.xz").write_text("damaged")
    with pytest.raises(Unavailable, match="can't take the kernel"):
        kernels.prepare(str(tmp_path))
    assert os.listdir(store.folder_of("kernels")) == []


def test_a_kernel_with_no_9p_is_refused(tmp_path):
    kernels.prepare(unpack(tmp_path, "6.1-cloud", {}))
    with pytest.raises(Unavailable, match="6.1-cloud has no 9p;"):  # noqa: RUF043
        blueprint.boot_for(Policy(), sys.executable, ("virtio_pci", "9p"))


def test_the_operator_chooses_the_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "KVM", str(device := tmp_path / "kvm"))

    def chosen(setting):
        monkeypatch.setenv(monitor.ACCELERATOR_SETTING, setting)
        return monitor.accelerator()

    assert chosen("") == "tcg"
    with pytest.raises(Unavailable, match="can't open"):
        chosen("kvm")
    device.touch()
    assert (chosen(""), chosen("tcg")) == ("kvm", "tcg")
    with pytest.raises(PolicyError, match="auto, kvm or tcg"):
        chosen("fast")
