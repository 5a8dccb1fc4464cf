"""The first program in a remote sandbox, which takes in the greeting."""

import marshal
import subprocess
import sys

from ringfence.backends import remote

GUEST = "def main(plan): return lambda: print(len(plan['contents']), input())"


def test_a_large_workspace_arrives_and_what_follows_it_is_left_unread():
    size = 128 << 20
    sent = marshal.dumps(({"guest": GUEST}, {"guest": "guest", "contents": bytes(size)}))
    done = subprocess.run(
        [sys.executable, "-c", remote.boot()],
        input=b"%10d%borders\n" % (len(sent), sent),
        capture_output=True,
        timeout=30,
    )
    assert done.stdout == b"%d orders\n" % size, done.stderr
