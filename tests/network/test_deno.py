"""Deno's `fetch` and imports go through the allowlist, with its secrets."""

import pytest
from leftovers import require

import ringfence

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("authority", "backend")]

API, OTHER = "api.example.com", "other.example.com"
VALUE = "canary-7f3a9c51e2d84b06"


def js(code, port, **fields):
    require("deno")
    usual = {
        "allow_hosts": [f"{API}:{port}"],
        "pin_hosts": dict.fromkeys((API, OTHER), "127.0.0.1"),
    }
    return ringfence.run_code(code, language="js", **usual | fields)


def test_fetch_carries_a_secret_to_its_host_and_reaches_no_other(https):
    code = f"""
        await fetch("{https.url(API)}", {{ headers: {{ Authorization: Deno.env.get("TOKEN") }} }});
        await fetch("{https.url(OTHER)}").catch((error) => console.log(error.name));
    """
    result = js(code, https.port, secrets={"TOKEN": ringfence.Secret([API], VALUE)})
    assert result.stdout == "NotCapable\n", result.stderr
    assert [request.headers["Authorization"] for request in https.requests] == [VALUE]
    assert [each.allow for each in result.denials] == [("allow_hosts", f"{OTHER}:{https.port}")]


@pytest.mark.once
def test_the_proxy_holds_what_deno_can_not_say(https):
    url = https.url(API)
    code = f"for (const method of ['GET', 'POST']) console.log((await fetch('{url}', {{ method }})).ok)"
    result = js(code, https.port, allow_hosts=[f"GET *.example.com:{https.port}/*"])
    assert result.stdout == "true\nfalse\n", result.stderr
    assert len(https.requests) == 1 and result.denials[0].target.startswith("POST")


@pytest.mark.once
def test_an_import_is_fetched_only_from_an_allowed_host(https):
    js(f"import '{https.url(API)}a.js'", https.port)
    asked = len(https.requests)
    result = js(f"import '{https.url(OTHER)}a.js'", https.port)
    assert asked == len(https.requests) > 0
    assert [each.allow for each in result.denials] == [("allow_hosts", f"{OTHER}:{https.port}")]
