import time

import pytest

from ringfence import Sandbox

pytestmark = pytest.mark.usefixtures("backend")


def test_a_change_in_place_within_a_nested_protected_folder_is_reported(tmp_path):
    changed = [tmp_path / "src/.vscode/tasks.json", tmp_path / "inner/.git/hooks/deep/pre-push"]
    for path in (*changed, tmp_path / "src/.vscode/untouched"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    events = []
    with Sandbox(workspace=tmp_path, workspace_mode="write", on_event=events.append) as box:
        time.sleep(0.02)  # File times tick slowly.
        box.run(["tee", *changed], stdin="x").check()
    assert {event.data["target"] for event in events} == set(map(str, changed))
