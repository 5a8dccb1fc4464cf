"""With patterns, common keys and tokens are masked. The examples are made up, piece by piece."""

import json

import pytest

from ringfence.redaction import Redactor

BODY = "a1B2c3D4e5" * 4
HEADER, FOOTER = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))
LINES = [HEADER, *["Qk9E" * 16] * 3, "c2hvcnQ=", FOOTER]
KEY = "[REDACTED:private-key]"
redactor = Redactor({}, patterns=True)


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("aws-key", "AK" + "IA" + "A1B2" * 4),
        ("google-key", "AI" + "za" + BODY[:35]),
        ("google-token", "ya" + "29." + BODY),
        ("github-token", "gh" + "p_" + BODY[:36]),
        ("github-token", "github" + "_pat_" + BODY[:22] + "_" + BODY),
        ("gitlab-token", "gl" + "pat-" + BODY[:20]),
        ("slack-token", "xo" + "xb-123-456-" + BODY),
        ("openai-key", "s" + "k-" + BODY),
        ("openai-key", "s" + "k-proj-" + BODY + "_-" + BODY),
        ("anthropic-key", "s" + "k-ant-api03-" + BODY),
        ("huggingface-token", "h" + "f_" + BODY[:34]),
        ("stripe-key", "s" + "k_live_" + BODY[:24]),
        ("npm-token", "np" + "m_" + BODY[:36]),
        ("pypi-token", "py" + "pi-Ag" + BODY * 400),
        ("jwt", "ey" + "J" + BODY + ".ey" + "J" + BODY + "." + BODY),
    ],
    ids=lambda text: text[:12],
)
def test_a_token_is_masked_whole_and_only_when_asked(name, token):
    assert Redactor({}, patterns=False).text(token) == token
    for before in ("", "key=", "\x1b[31m", "\\n"):
        assert redactor.text(f"{before}{token}, b") == f"{before}[REDACTED:{name}], b"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Authorization: Bearer {}\r\n", "authorization"),
        ("authorization: Basic {}\n", "authorization"),
        ("postgres://me:{}@db.example.com/x", "password"),
        ("aws_secret_access_key = {}\n", "aws-secret"),
        ("AccountKey={};", "azure-key"),
        ("xxxgh" + "p_{}", "github-token"),
    ],
)
def test_what_introduces_a_secret_stays(text, name):
    assert redactor.text(text.format(BODY)) == text.format(f"[REDACTED:{name}]")


@pytest.mark.parametrize(
    "text",
    [
        "task-" + BODY,
        "pip install sk-learn-extensions-for-everyone",
        "https://example.com:8443/a@b and ssh://git@example.com:22",
        "npm_config_registry hf_hub_download Bearer of news",
        "-----BEGIN CERTIFICATE-----\n" + "Qk9E" * 16 + "\n",
    ],
)
def test_lookalikes_are_left_alone(text):
    assert redactor.text(text) == text


@pytest.mark.parametrize("between", ["\n", "\r\n", "\n    ", " ", "\n+", "\nkey.pem:7: "])
def test_a_private_key_is_masked_whole(between):
    assert redactor.text(f"a\n{between.join(LINES)}\nb\n") == f"a\n{KEY}\nb\n"


def test_a_private_key_is_masked_in_json_and_when_encrypted():
    assert redactor.text(json.dumps(["\n".join(LINES), 1])) == f'["{KEY}", 1]'
    fields = ["Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,00", ""]
    assert redactor.text("\n".join([HEADER, *fields, *LINES[1:]])) == KEY


def test_a_private_key_that_is_cut_short_is_masked():
    assert redactor.text("\n".join(LINES[:3])[:-50]) == KEY
    assert redactor.text("\n".join([*LINES[:3], "and so on"])) == f"{KEY}\nand so on"


def test_a_mention_of_the_header_does_not_swallow_what_follows():
    shown = redactor.stream().feed(f"found {HEADER} here\n3 files read\n".encode())
    assert shown.decode() == f"found {KEY} here\n3 files read\n"
