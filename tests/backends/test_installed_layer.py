"""The Landlock layer that the boxes of a blueprint share, to withhold files among Python's."""

import os
import sys
import venv

import pytest

import ringfence

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("landlock")]

SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site-packages with a withheld file. Every box is started when it is asked for."""
    monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    monkeypatch.setattr("ringfence.backends.landlock.installed.SETTLING_TIME", -60)
    monkeypatch.setattr("ringfence.backends.landlock.installed.MAX_AGE", 3600)
    venv.create(env := tmp_path.resolve() / "env", symlinks=True)
    (info := env / SITE / "plain-1.dist-info").mkdir()
    (info / "METADATA").write_text("shown")
    (info / "direct_url.json").write_text("canary")
    return env / SITE


def run(site, command, **policy):
    return ringfence.run(command, python=site.parents[2] / "bin/python", **policy)


def test_each_box_is_refused_a_withheld_file(site):
    """The supervisor leaves these opens to the kernel, so only the layer stands in the way."""
    info = site / "plain-1.dist-info"
    for _ in range(3):
        assert run(site, f"cat {info}/METADATA {info}/direct_url.json").stdout == "shown"


def test_the_ruleset_is_built_again_only_for_what_the_host_has_replaced(site, monkeypatch):
    from ringfence.backends.landlock.installed import InstalledLayer
    from ringfence.guest.supervisor.view import READ, View

    builds, build = [], InstalledLayer._build
    monkeypatch.setattr(InstalledLayer, "_build", lambda *given: builds.append(build(*given)))
    (shown := site.parent / "shown").write_text("")
    withheld = os.fsencode(site / "plain-1.dist-info/direct_url.json")
    rules = {os.fsencode(site): READ, os.fsencode(shown): READ, withheld: 0}
    layer = InstalledLayer(View(rules, {}, (), installed=[withheld]))

    def builds_so_far():
        with layer.lend([f"{site.parent}/0"]):
            return len(builds)

    layer.retain()
    try:
        assert [builds_so_far(), builds_so_far()] == [1, 1]
        (site.parent / "saved").write_text("")
        os.replace(site.parent / "saved", shown)
        assert [builds_so_far(), builds_so_far()] == [2, 2]
        before = site.stat().st_ctime_ns
        while site.stat().st_ctime_ns == before:  # File times come from a coarse clock.
            (site / f"{os.urandom(4).hex()}.py").write_text("")
        assert [builds_so_far(), builds_so_far()] == [3, 3]
    finally:
        layer.retire()


def test_a_file_moves_between_a_grant_and_the_boxs_own_folders(site, tmp_path):
    (written := tmp_path / "written").mkdir()
    code = f"""if True:
        import os
        os.mkdir("a"), open("file", "w").close()
        os.rename("file", "a/file"), os.rename("a/file", "{written}/file")
    """
    run(site, ["python", "-c", code], write=written).check()
    assert os.listdir(written) == ["file"]


def test_a_job_holds_no_ruleset(site):
    code = "import os; print([fd for fd in range(3, 256) if os.path.exists(f'/proc/self/fd/{fd}')])"
    result = ringfence.run_code(code, python=site.parents[2] / "bin/python")
    assert result.check().stdout == "[]\n"
