"""Finds the service that the E2B SDK's variables name, and turns its failures into our errors."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ringfence.errors import Busy, RingfenceError, SandboxError, Unavailable
from ringfence.extras import install_command

REQUEST_TIME = 30.0
_THEIR_DOMAINS = ("e2b.app", "e2b.dev")
# E2B's other host names, like 8000-ID.e2b.app, lead to whatever a customer runs in a sandbox.
_THEIR_HOSTS = {f"{part}.{domain}" for part in ("api", "sandbox") for domain in _THEIR_DOMAINS}
_MOST_SAID = 300


@dataclass(frozen=True)
class Service:
    key: str = field(repr=False)
    domain: str
    api_url: str
    sandbox_url: str

    @property
    def is_e2b(self) -> bool:
        """Whether it is E2B's own. The sandboxes of another server may not be virtual machines."""
        urls = map(urlsplit, filter(None, (self.api_url, self.sandbox_url)))
        return self.domain in _THEIR_DOMAINS and all(
            url.scheme == "https" and url.hostname in _THEIR_HOSTS for url in urls
        )

    @property
    def name(self) -> str:
        place = urlsplit(self.api_url).netloc.rpartition("@")[2]
        return "E2B's service" if self.is_e2b else f"the server at {place}"

    def options(self) -> dict[str, Any]:
        """For the SDK, which would otherwise read the variables again, and may find others."""
        return {
            "api_key": self.key,
            "domain": self.domain,
            "api_url": self.api_url,
            "sandbox_url": self.sandbox_url or None,
            "debug": False,
            "request_timeout": REQUEST_TIME,
        }

    def quote(self, error: BaseException) -> str:
        """The error's text, made safe to show: the SDK repeats what the server sent."""
        text = (str(error) or type(error).__name__).replace(self.key, "[key]")[:_MOST_SAID]
        return "".join(c if c.isprintable() else " " for c in text)

    def refusal(self, error: Exception, template: str) -> RingfenceError:
        """The error to raise when the SDK has failed to make a sandbox."""
        import e2b

        said, status = self.quote(error), getattr(error, "status_code", None)
        if isinstance(error, e2b.AuthenticationException):
            return Unavailable(f"backend: {self.name} refused the key; check E2B_API_KEY")
        if isinstance(error, e2b.RateLimitException | e2b.exceptions.ServiceBusyException):
            return Busy(f"{self.name} is full or your quota is used up ({said}); try again")
        if status == 404 or isinstance(error, e2b.TemplateException):
            return Unavailable(
                f"image: {self.name} can't start the template {template!r} ({said}); name another"
            )
        if status is None:
            return Unavailable(
                f"backend: could not reach {self.name} ({said}); check the network and E2B_API_URL"
            )
        kind = SandboxError if status >= 500 else Unavailable
        return kind(f"backend: {self.name} made no sandbox ({said})")


def find() -> Service:
    if not importlib.util.find_spec("e2b"):
        raise Unavailable(f"E2B's SDK is missing; run: {install_command('e2b')}")
    key, domain, api_url, sandbox_url, debug = (
        os.environ.get(f"E2B_{name}", "")
        for name in ("API_KEY", "DOMAIN", "API_URL", "SANDBOX_URL", "DEBUG")
    )
    if not key:
        raise Unavailable("there is no key for the service; set E2B_API_KEY")
    if not (key.isascii() and key.isprintable()):
        raise Unavailable("the key holds a character that no key has; check E2B_API_KEY")
    if debug.lower() == "true":
        raise Unavailable("in its debug mode the SDK makes no sandbox; unset E2B_DEBUG")
    for name, url in (("API", api_url), ("SANDBOX", sandbox_url)):
        if url and not _is_url(url):
            raise Unavailable(f"E2B_{name}_URL is no URL; write it like http://127.0.0.1:8000")
    chosen = domain.lower().rstrip(".") or _THEIR_DOMAINS[0]
    found = Service(key, chosen, api_url or f"https://api.{chosen}", sandbox_url)
    if not (found.is_e2b or chosen not in _THEIR_DOMAINS or (api_url and sandbox_url)):
        raise Unavailable(
            "with one URL set, the key or the files would still go to E2B; set both E2B_API_URL "
            "and E2B_SANDBOX_URL"
        )
    return found


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname)
    except ValueError:
        return False
