"""The sandboxes of one server."""

from ringfence.policy import Policy
from ringfence.server.hosted import Hosted
from ringfence.server.keys import Keys


class Fleet:
    def __init__(self, keys: Keys, policy: Policy) -> None:
        self.keys, self.policy = keys, policy
        self.running: dict[str, Hosted] = {}
