import asyncio

import pytest
from leftovers import eventually, sleepers
from refusals import HIDDEN, READ_ONLY, UNSEEN, refused

from ringfence import Denied, PolicyError, Sandbox, SandboxError, aio, loop
from ringfence.sandbox import approver

pytestmark = pytest.mark.usefixtures("backend")


def yes(request):
    return True


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").write_text("canary")
    return tmp_path / "outside"


@pytest.fixture(params=["scratch", "on disk", "overlay", "write"])
def fields(request, tmp_path):
    (tmp_path / "project").mkdir()
    if request.param in ("overlay", "write"):
        return {"workspace": tmp_path / "project", "workspace_mode": request.param}
    return {"disk": "1GiB"} if request.param == "on disk" else {}


def test_it_widens_access_to_the_same_files_and_then_all_is_as_before(outside, fields):
    with Sandbox(approve=yes, **fields) as box:
        box.shell("kept=1; echo a > before; sleep 25 &")
        box.run_cell("x = 1")
        assert not box.run(["cat", outside]).ok
        with box.elevate("to read it", 20, read=[outside]):
            assert box.policy.read == (str(outside),)
            assert (
                box.shell(f"cat before {outside} | tee after ~/h $TMPDIR/t").stdout == "a\ncanary"
            )
            assert box.files.read(outside) == b"canary"
            process = box.spawn("sleep 25")
            linger = "for n in $(seq 250); do [ -e ~/ended ] && touch late; sleep 0.1; done"
            box.run(f"(setsid sh -c '{linger}' &)")
        assert process.wait().reason == "cancelled"
        assert refused(box.run(["cat", outside]), UNSEEN) and box.policy.read == ()
        assert (box.shell("echo $kept").stdout, sleepers(box)) == ("1\n", 1)
        assert box.run_cell("x").value == "1"
        look = "touch ~/ended; sleep 1.2; ls; cat ~/h $TMPDIR/t | wc -l"
        assert box.run(look).stdout == "after\nbefore\n2\n"
        if fields.get("workspace_mode") != "write":
            assert [change.path for change in box.changes()] == ["after", "before"]


def test_it_ends_when_its_time_is_up(outside):
    def expire(*_):
        with loop.lock:
            box._wrapped._session._expire()

    def require_that_access_is_gone():
        assert box.run(["cat", outside]).stdout == ""
        # On landlock the error is another, until the elevated box's link in /tmp has been removed.
        assert eventually(lambda: box._wrapped._session.elevation.session.connection.released)
        assert refused(box.run(["cat", outside]), UNSEEN)

    with Sandbox(approve=yes) as box:
        with box.elevate("until its run has begun", 100, read=[outside]):
            result = box.run(f"cat {outside}; sleep 20", on_output=expire)
            assert (result.stdout, result.reason) == ("canary", "lifetime")
            require_that_access_is_gone()
        with box.elevate("briefly", 0.5, read=[outside]):
            assert eventually(lambda: box.policy.read, is_=()) == ()
            require_that_access_is_gone()


def fail(request):
    raise OSError("no terminal")


@pytest.mark.parametrize("approve", [None, lambda _: False, lambda _: "yes", lambda _: None, fail])
@pytest.mark.once
def test_anything_but_a_yes_is_a_no(outside, approve):
    with Sandbox(approve=approve) as box:
        with (
            pytest.raises(Denied, match="elevation refused"),
            box.elevate("why", 5, read=[outside]),
        ):
            pytest.fail("the block ran")
        assert not box.run(["cat", outside]).ok


@pytest.mark.once
def test_a_late_yes_is_a_no(monkeypatch):
    import threading

    late = threading.Event()
    monkeypatch.setattr(approver, "ANSWER_TIME", 0.1)
    with Sandbox(approve=lambda _: late.wait(20)) as box:
        with pytest.raises(Denied), box.elevate("why", 5, memory="1GiB"):
            pytest.fail("the block ran")
        late.set()


@pytest.mark.once
def test_the_request_shows_exactly_what_is_asked(outside):
    asked = []
    with Sandbox(approve=asked.append) as box, pytest.raises(Denied):
        box.elevate(
            "fine\x1b[2K\nread: nothing", 90, read=[outside], allow_hosts="Example.com"
        ).__enter__()
    assert str(asked[0]).splitlines() == [
        "elevation: fine\\x1b[2K\\nread: nothing",
        "  seconds: 90s",
        f"  read: {outside}",
        "  allow_hosts: example.com",
    ]


def test_protections_and_the_disk_limit_carry_over(tmp_path):
    (tmp_path / ".env").write_text("canary")
    with Sandbox(workspace=tmp_path, hide=[".env"], disk="8MiB", approve=yes) as box:
        box.run("head -c 6M /dev/zero > a").check()
        with box.elevate("more memory", 20, memory="1GiB", hide=[]):
            assert refused(box.run("cat .env"), HIDDEN)
            assert box.run("head -c 6M /dev/zero > b").reason == "disk"


def test_it_can_lift_read_only_for_a_while():
    with Sandbox(read_only=True, approve=yes) as box:
        with box.elevate("to write", 20, read_only=False):
            assert box.run("touch a").ok
        assert refused(box.run("ls a && touch b"), READ_ONLY)


@pytest.mark.once
def test_bad_requests_are_refused_before_anybody_is_asked():
    with Sandbox(approve=fail) as box:
        for seconds, fields in [(None, {}), (-1, {}), (5, {"disk": "1GiB"}), (5, {"raed": []})]:
            with pytest.raises(PolicyError):
                box.elevate("why", seconds, **fields).__enter__()


def test_closing_the_sandbox_ends_its_elevation_and_they_do_not_nest():
    async def main():
        async with aio.AsyncSandbox(approve=yes) as box, box.elevate("why", 20, memory="1GiB"):
            with pytest.raises(SandboxError, match="elevated already"):
                await box.elevate("again", 5).__aenter__()
            process = await box.spawn("sleep 20")
            await box.close()
            assert (await process.wait()).reason == "cancelled"

    asyncio.run(main())
