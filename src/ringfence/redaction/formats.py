"""The table of key and token formats."""

from typing import Literal, NamedTuple


class Format(NamedTuple):
    """A token is one of `leads`, then `proof`, then any length of `rest`, as expressions.

    `proof` is bounded, and more data can't undo it; `pending` matches whatever could still grow
    into it. If they have a group, the secret starts there. A `weak` lead counts only at the start
    of a word, and a `label` stays visible.
    """

    name: str
    leads: list[bytes]
    lead: Literal["strong", "weak", "label"]
    proof: bytes
    pending: bytes
    rest: bytes | None = None


def _run(
    name: str,
    leads: str,
    alphabet: str,
    least: int,
    lead: Literal["strong", "weak", "label"] = "strong",
) -> Format:
    """A format whose body is at least so many characters of one alphabet."""
    proof, pending, rest = (
        f"[{alphabet}]{count}".encode() for count in (f"{{{least}}}", f"{{0,{least}}}+", "*")
    )
    return Format(name, leads.encode().split(b"|"), lead, proof, pending, rest)


_PLAIN, _URL, _BASE64 = "A-Za-z0-9", r"\w-", "A-Za-z0-9+/="
_AWS_LABELS = "|".join(
    f"{label}{sign}"
    for label in ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY", "SecretAccessKey")
    for sign in ("=", " = ", '="', "='", ": ", '": "', '":"', "': '")
)
_SCHEMES = "Bearer |" + "|".join(
    f"uthorization: {scheme} " for scheme in ("bearer", "Basic", "basic", "Token", "token")
)
_USER, _PASSWORD = rb'[^\x00-\x20"<>/?#@:\[]{0,128}+:', rb'[^\x00-\x20"<>/@]{1,256}+'

PRIVATE_KEY = Format(
    "private-key",
    [b"-----BEGIN "],
    "strong",
    rb"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----",
    rb"[A-Z0-9 ]{0,41}+-{0,4}",
)

FORMATS = (
    _run("aws-key", "AKIA|ASIA", "A-Z0-9", 16, "weak"),
    _run("aws-secret", _AWS_LABELS, _BASE64, 40, "label"),
    _run("azure-key", "AccountKey=|SharedAccessKey=", _BASE64, 40, "label"),
    _run("digitalocean-token", "dop_v1_|doo_v1_|dor_v1_", _PLAIN, 40),
    _run("google-key", "AIza", _URL, 35, "weak"),
    _run("google-token", "ya29.|GOCSPX-", r"\w.-", 24),
    _run("github-token", "ghp_|gho_|ghu_|ghs_|ghr_", _PLAIN, 30),
    _run("github-token", "github_pat_", r"\w", 30),
    _run("gitlab-token", "glpat-|gldt-|glrt-|glptt-|glcbt-", r"\w.-", 20),
    _run("slack-token", "xoxb-|xoxp-|xoxa-|xoxr-|xoxs-|xoxe-|xapp-", _URL, 16),
    _run("slack-webhook", "hooks.slack.com/services/", r"\w/", 24, "label"),
    _run("anthropic-key", "sk-ant-", _URL, 20),
    _run("openai-key", "sk-proj-|sk-svcacct-|sk-admin-", _URL, 20),
    _run("openai-key", "sk-", _PLAIN, 20, "weak"),
    _run("huggingface-token", "hf_", _PLAIN, 30, "weak"),
    _run("stripe-key", "sk_live_|sk_test_|rk_live_|rk_test_|whsec_", _PLAIN, 16),
    _run("npm-token", "npm_", _PLAIN, 30),
    _run("pypi-token", "pypi-Ag", _URL, 30),
    _run("authorization", _SCHEMES, r"\w.~+/=-", 16, "label"),
    Format(
        "jwt",
        [b"eyJ"],
        "weak",
        rb"[\w-]{8,1024}+\.ey",
        rb"[\w-]{0,1024}+(?:\.e?)?",
        rb"[\w.-]*",
    ),
    Format(
        "password",
        [b"://"],
        "label",
        rb"%b(%b)(?=@)" % (_USER, _PASSWORD),
        rb"%b(%b)" % (_USER, _PASSWORD),
    ),
    PRIVATE_KEY,
)
