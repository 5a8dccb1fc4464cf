import asyncio
import gzip
import io
import json

import pytest

from ringfence import Policy, PolicyError, Result
from ringfence.batch.engine import result_of
from ringfence.batch.files import MAX_LINE, read_lines

CLEAN = '{"id": "é\u2028", "code": "print(1)"}\n{"command": "date"}\n'


def lines_of(data):
    return list(read_lines(io.BufferedReader(io.BytesIO(data)), "jobs.jsonl"))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
        gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-16"), mtime=0),
    ],
    ids=range(12),
)
def test_however_a_file_was_saved_it_holds_the_same_jobs(data):
    lines = lines_of(data)
    jobs = [{"id": "é\u2028", "code": "print(1)"}, {"command": "date"}]
    assert [line.job() for line in lines] == jobs
    assert [line.digest() for line in lines] == [line.digest() for line in lines_of(CLEAN.encode())]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b"{oops", "not JSON"),
        (b'{"code": "caf\xe9"}', "not UTF-8"),
        (b'{"code": "1", "code": "2"}', "twice"),
        (b'{"policy": {"cpu_time": 1, "cpu-time": 2}}', "twice"),
        (b'{"policy": {"hide": "a, b"}}', "one path or several"),
        (b'{"id": NaN}', "NaN"),
        (b'{"id": 1e999}', "1e999"),
        (b"[" * 200_000, "nested"),
        (b"x" * (2 * MAX_LINE + 5), "longer than"),
    ],
    ids=range(9),
)
def test_a_bad_line_spoils_only_itself(bad, complaint):
    first, second = lines_of(b"\n" + bad + b"\n{}\n")
    assert (first.number, second.number, second.job()) == (2, 3, {})
    assert isinstance(first.job(), PolicyError)
    assert complaint in str(first.job())


def test_a_job_is_spelt_as_freely_as_a_policy_file(monkeypatch):
    async def run(policy, **given):
        seen.append((policy, given))
        return Result(reason="exited", message="")

    monkeypatch.setenv("HOME", "/home/me")
    seen = []
    fields = {"CPU-time": "1m30s", "processes": "8", "hide": "~/a", "env": {"a-B": "1"}}
    job = {"Code": "1", "collect": "x", "snapshot": "~/s", "files": {"A-b": ""}, "policy": fields}
    [line] = lines_of(json.dumps(job).encode())
    asyncio.run(result_of(line.job(), Policy(), run))
    meant = Policy(cpu_time=90, processes=8, hide=["/home/me/a"], env={"a-B": "1"})
    given = {"code": "1", "collect": ["x"], "snapshot": "/home/me/s", "files": {"A-b": ""}}
    assert seen == [(meant, given)]


def test_a_line_of_exactly_the_limit_is_read():
    [line] = lines_of(b'"' + b"x" * (MAX_LINE - 2) + b'"\n')
    assert len(line.job()) == MAX_LINE - 2


def test_a_cut_gzip_file_is_not_taken_for_a_shorter_one():
    with pytest.raises(PolicyError, match="can't be read past line"):
        lines_of(gzip.compress(CLEAN.encode())[:-6])
