import os

from ringfence.server.e2b.store import Record, Store


def test_a_record_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    store, synced = Store("test"), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    store.write(Record(id="saved", owner="ada", template="base"))
    os.close(store._held)
    assert synced == [path.stat().st_ino for path in (store.folder / "saved.json", store.folder)]
