"""What each kind of record holds, as the members of a JSON object. No I/O."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple, TypeAlias

from ringfence.audit.commands import may_hold_secrets
from ringfence.audit.passwords import is_secret_name
from ringfence.audit.scrubbing import Scrubber
from ringfence.policy import Policy, RunLimits
from ringfence.policy.fields import FIELDS
from ringfence.redaction import Redactor
from ringfence.result import Result

Secrets: TypeAlias = tuple[tuple[str, str], ...]

# Bytes of JSON. All that one record can hold stays under `chain.LONGEST`.
CODE_SIZE = 64 * 1024
VALUE_SIZE = 8 * 1024
_POLICY_SIZE = 96 * 1024
_WORD_SIZE = 128
_MOST_VALUES = 24
_GUESSED = range(
    6, 4096
)  # Lengths of undeclared secrets to look for; shorter ones occur by chance.
_MOST_GUESSED = 32

# A short line that can hold neither a token nor an assignment needs no scrubbing.
PLAIN = re.compile(r"""[a-z0-9AC-HL-Z \n()\[\]{}+*/,;&|<>$'"]{0,1024}""")

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Kept(NamedTuple):
    """A part of a record as JSON, and the names of its fields that had to be changed."""

    text: str
    redacted: list[str]
    capped: list[str]


class Start(NamedTuple):
    """The number of a start's record, and its call, which the end need not scrub again."""

    number: int
    call: Kept


def with_guesses(secrets: Secrets, guesses: Mapping[str, str]) -> Secrets:
    """A redactor for the declared secrets, and for values that merely look like secrets."""
    if not guesses:
        return secrets
    likely = (pair for pair in guesses.items() if len(pair[1]) in _GUESSED)
    return secrets + tuple(islice(likely, _MOST_GUESSED))


@lru_cache(maxsize=32)
def _redactor(secrets: Secrets) -> Redactor:
    names: dict[str, str] = {}
    for name, value in secrets:
        while names.setdefault(name, value) != value:
            name += "+"
    return Redactor(names, patterns=True)


def event(kind: str, data: Mapping[str, Any], origin: str, secrets: Secrets) -> str:
    """An event's record. The data is nested, since it may have a `kind` key of its own."""
    scrubber = Scrubber(_redactor(secrets))
    kept = _event_data(scrubber, data)
    if (more := with_guesses(secrets, scrubber.found)) != secrets:
        # A password among a tool's arguments may be in its result as well.
        scrubber = Scrubber(_redactor(more))
        kept = _event_data(scrubber, data)
    changes = _changes([*scrubber.redacted], [*scrubber.capped])
    return f'"kind":{quoted(kind[:_WORD_SIZE])},{origin},"data":{_encode(kept)}{changes}'


def _event_data(scrubber: Scrubber, data: Mapping[str, Any]) -> dict[str, object]:
    # Each value has its own size limit, so that huge arguments can't crowd out the outcome.
    kept: dict[str, object] = {}
    for key, value in islice(data.items(), _MOST_VALUES):
        name = str(scrubber.field("data", key, _WORD_SIZE))
        if is_secret_name(name):
            value = scrubber.mask(name, name, value)
        kept[name] = scrubber.field(name, value, VALUE_SIZE)
    if len(data) > _MOST_VALUES:
        scrubber.capped["data"] = None
    return kept


def start(call: Kept, origin: str, policy: Policy | None, secrets: Secrets) -> str:
    """The record of a call that is about to run, with the policy's non-default fields."""
    return f'"kind":"start",{origin},{_joined(call, _policy(policy, secrets, whole=False))}'


def run(
    call: Mapping[str, Any],
    result: Result | None,
    problem: str,
    origin: str,
    policy: Policy | None,
    secrets: Secrets,
) -> str:
    """The record of a call that has ended. `call["start"]` is its `Start`, if it has one."""
    message = problem or (result.message if result and not result.ok else "")
    began: Start | None = call.get("start")
    kept = began.call if began and not message else scrubbed(call, secrets, message)
    number = f'"start":{began.number},' if began else ""
    members = _joined(kept, _policy(policy, secrets, whole=True))
    return f'"kind":"run",{origin},{number}{_outcome(result)},{members}'


def _joined(call: Kept, policy: Kept) -> str:
    changes = _changes(call.redacted + policy.redacted, call.capped + policy.capped)
    return f'{call.text},"policy":{policy.text}{changes}'


def scrubbed(call: Mapping[str, Any], secrets: Secrets, message: str = "") -> Kept:
    """The members that describe a call."""
    scrubber = Scrubber(_redactor(secrets))
    given: dict[str, object] = {}
    if env := call.get("env"):
        given["env"] = scrubber.variables("env", env, VALUE_SIZE)
        if scrubber.found:
            scrubber.redactor = _redactor(with_guesses(secrets, scrubber.found))
    for name in ("cwd", "files", "snapshot"):
        if value := call.get(name):
            given[name] = scrubber.field(name, [*value] if name == "files" else value, VALUE_SIZE)
    if stdin := call.get("stdin"):
        given["stdin_size"] = len(stdin)
    given |= {name: True for name in ("pty", "approved", "elevated") if call.get(name)}
    if message:
        given["message"] = scrubber.field("message", message, VALUE_SIZE)
    # Joined as text, since every run pays for this and most parts are already JSON.
    text = (
        f'"how":{quoted(call.get("how", "run"))},'
        f"{_program(scrubber, call, bool(secrets or scrubber.found))},"
        f'"fresh":{"true" if call.get("fresh", True) else "false"},'
        f"{_encode(given)[1:-1] + ',' if given else ''}"
        f'"limits":{_limits(call.get("limits"))}'
    )
    return Kept(text, [*scrubber.redacted], [*scrubber.capped])


def _program(scrubber: Scrubber, call: Mapping[str, Any], has_secrets: bool) -> str:
    def kept(name: str, value: object, code: bool = False) -> str:
        text = value if isinstance(value, str) and not has_secrets else ""
        if text and PLAIN.fullmatch(text) and not may_hold_secrets(text):
            return quoted(text)
        return _encode(scrubber.field(name, value, CODE_SIZE, code=code))

    if (source := call.get("code")) is not None:
        language = str(call.get("language") or "python")[:_WORD_SIZE]
        code = kept("code", source, code=language != "bash")
        members = f'"command":null,"language":{quoted(language)},"code":{code}'
    else:
        source = call.get("command")
        members = f'"command":{kept("command", source)}'
    if isinstance(source, (list, tuple)):
        data = b"\0".join(map(_bytes, source))
    else:
        data = _bytes(source)
    return f'{members},"code_sha256":"{sha256(data).hexdigest()}"'


def _bytes(word: object) -> bytes:
    return word if isinstance(word, bytes) else str(word).encode(errors="surrogatepass")


def _outcome(result: Result | None) -> str:
    if result is None:
        return '"exit_code":null,"signal":null,"reason":"error","usage":null,"output_size":null'
    usage = result.usage
    return (
        f'"exit_code":{"null" if result.exit_code is None else result.exit_code},'
        f'"signal":{result.signal or "null"},"reason":{quoted(result.reason)},'
        f'"usage":{{"wall_time":{_seconds(usage.wall_time)},"cpu_time":{_seconds(usage.cpu_time)},'
        f'"peak_memory":{usage.peak_memory}}},'
        f'"output_size":{len(result.stdout_bytes) + len(result.stderr_bytes)},'
        f'"output_sha256":"{output_digest(result)}",'
        f'"truncated":{"true" if result.truncated else "false"}'
    )


def _seconds(seconds: float) -> str:
    return f"{seconds:.6f}" if 0 <= seconds < 1e12 else "null"


def output_digest(result: Result) -> str:
    """One hash of stdout, then stderr, then a cell's value."""
    digest = sha256(result.stdout_bytes)
    if result.stderr_bytes or result.value is not None:
        digest.update(b"\0%b\0%b" % (result.stderr_bytes, _bytes(result.value or "")))
    return digest.hexdigest()


@lru_cache(maxsize=32)
def _limits(limits: RunLimits | None) -> str:
    return _encode(limits._asdict() if limits else None)


@lru_cache(maxsize=64)
def _policy(policy: Policy | None, secrets: Secrets, *, whole: bool) -> Kept:
    if policy is None:
        return Kept("null", [], [])
    scrubber, fields, left = Scrubber(_redactor(secrets)), policy.to_dict(), _POLICY_SIZE
    for name, row in FIELDS.items():
        if getattr(policy, name) != row.default:
            scrub = scrubber.variables if name == "env" else scrubber.field
            fields[name] = scrub(f"policy.{name}", fields[name], max(left // 3, _WORD_SIZE))
            left -= len(_encode(fields[name]))
        elif not whole:
            fields.pop(name, None)
    return Kept(_encode(fields), [*scrubber.redacted], [*scrubber.capped])


def _changes(redacted: list[str], capped: list[str]) -> str:
    text = f',"redacted":{_encode(redacted)}' if redacted else ""
    return f'{text},"capped":{_encode(capped)}' if capped else text
