from pathlib import Path

import pytest

from ringfence import Denied
from ringfence.gate import beneath, mail_to


@pytest.mark.parametrize(
    ("verdict", "reason"),
    [(False, "check"), (None, "check"), ("", "check"), ("too big", "too big"), (ValueError("no"), "ValueError: no")],
)  # fmt: skip
@pytest.mark.parametrize("is_async", [False, True])
def test_a_check_refuses_with_its_reason(gate, call, calls, verdict, reason, is_async):
    def check(arguments):
        if arguments == {"count": 1, "unit": "kg"}:
            return True
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    async def check_later(arguments):
        return check(arguments)

    @gate.tool(check=check_later if is_async else check)
    def order(count: int, unit: str = "kg"):
        calls.append(count)

    token = gate.grant().token
    call(gate, token, "order", {"count": 1})
    with pytest.raises(Denied, match=reason):
        call(gate, token, "order", {"count": 2})
    assert calls == [1]


@pytest.mark.parametrize(
    "path",
    ["{root}/../canary", "{root}/link", "{root}/up/canary", "{root}/up/new", "{root}/dangling", "{root}-other/a",
     "{root}/deep/../../canary", "{root}/loop/../link", "{root}/looped", "{root}/a\0", "../note", "~/a", "/"],
)  # fmt: skip
def test_beneath_refuses_every_way_out(gate, tmp_path, monkeypatch, path):
    root = tmp_path / "notes"
    (root / "a" / "b").mkdir(parents=True)
    (root / "note").write_text("inside")
    (tmp_path / "canary").write_text("outside")
    links = {"link": "../canary", "up": "..", "dangling": "../new", "deep": "a/b", "near": "note"}
    for name, target in (links | {"loop": "loop", "looped": "loop/../link"}).items():
        (root / name).symlink_to(target)
    monkeypatch.chdir(root / "a")

    @gate.tool(check=beneath(root))
    def read(path: Path):
        return path.read_text()

    token = gate.grant().token
    for good in ("note", "a/../note", "near"):
        assert gate.call(token, "read", {"path": f"{root}/{good}"}) == "inside"
    with pytest.raises(Denied, match="full path beneath"):
        gate.call(token, "read", {"path": path.format(root=root)})


@pytest.mark.parametrize(
    "address",
    ["a@example.org", "a@example.com.example.org", "a@sub.example.com", "a@notexample.com", "a@example.com\n",
     "a@example.org,b@example.com", "a@example.org@example.com", "a%example.org@example.com", "-f@example.com",
     "a@example.com <b@example.org>", "a@ex\u0430mple.com", "example.com", ""],
)  # fmt: skip
def test_mail_goes_only_to_plain_addresses_at_the_domain(gate, calls, address):
    @gate.tool(check=mail_to("example.com", "to", "cc"))
    def send(to: str, cc: list[str] | None = None):
        calls.append(to)

    token, good = gate.grant().token, "a.b+c@Example.com"
    gate.call(token, "send", {"to": good})
    for arguments in ({"to": address}, {"to": good, "cc": [good, address]}):
        with pytest.raises(Denied, match=r"plain address at example\.com"):
            gate.call(token, "send", arguments)
    assert calls == [good]


def test_joined_checks_must_both_pass_and_a_misnamed_argument_refuses(gate, tmp_path):
    mail, folder = mail_to("example.com"), beneath(tmp_path)
    gate.tool(name="attach", check=lambda a: mail(a) and folder(a))(lambda to, path: "sent")
    gate.tool(name="misnamed", check=folder)(lambda file: "read")
    token, path = gate.grant().token, str(tmp_path / "a")
    assert gate.call(token, "attach", {"to": "a@example.com", "path": path}) == "sent"
    with pytest.raises(Denied, match="plain address"):
        gate.call(token, "attach", {"to": "a@example.org", "path": path})
    with pytest.raises(Denied, match="doesn't have"):
        gate.call(token, "misnamed", {"file": path})
