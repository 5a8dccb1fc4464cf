"""Compiling a seccomp profile in Docker's format, with libseccomp as Docker does."""

import errno
import os
import re
from typing import Annotated, Any, Literal

import msgspec

from ringfence.errors import PolicyError, Unavailable
from ringfence.linux import calls
from ringfence.linux.seccomp import bpf
from ringfence.linux.seccomp.bpf import numbers

_ACTIONS = {
    "SCMP_ACT_ALLOW": bpf.ALLOW,
    "SCMP_ACT_ERRNO": bpf.ERRNO,
    "SCMP_ACT_KILL": bpf.KILL_THREAD,
    "SCMP_ACT_KILL_PROCESS": bpf.KILL_PROCESS,
    "SCMP_ACT_KILL_THREAD": bpf.KILL_THREAD,
    "SCMP_ACT_LOG": bpf.LOG,
    "SCMP_ACT_TRACE": bpf.TRACE,
    "SCMP_ACT_TRAP": bpf.TRAP,
}
_FATAL = (bpf.KILL_THREAD, bpf.KILL_PROCESS, bpf.TRAP)
_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}
_X32 = 0x40000000  # Where the numbers of the x32 ABI start.

_Errno = Annotated[int, msgspec.Meta(ge=0, le=4095)]
_Word = Annotated[int, msgspec.Meta(ge=0)]


class _Argument(msgspec.Struct, rename="camel"):
    index: Annotated[int, msgspec.Meta(ge=0, le=5)]
    op: Literal[
        "SCMP_CMP_EQ",
        "SCMP_CMP_GE",
        "SCMP_CMP_GT",
        "SCMP_CMP_LE",
        "SCMP_CMP_LT",
        "SCMP_CMP_MASKED_EQ",
        "SCMP_CMP_NE",
    ]
    value: _Word = 0
    value_two: _Word = 0


class _Condition(msgspec.Struct, rename="camel"):
    arches: list[str] | None = None
    caps: list[str] | None = None
    min_kernel: Annotated[str, msgspec.Meta(pattern=r"^(\d+\.\d+|$)")] | None = None


class _Rule(msgspec.Struct, rename="camel"):
    action: str
    names: list[str] | None = None
    name: str | None = None
    errno_ret: _Errno | None = None
    args: list[_Argument] | None = None
    includes: _Condition | None = None
    excludes: _Condition | None = None


class _Profile(msgspec.Struct, rename="camel"):
    default_action: str
    default_errno_ret: _Errno | None = None
    syscalls: list[_Rule] | None = None


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise PolicyError(
            f'seccomp: can\'t read the profile "{path}" ({error.strerror}); '
            'give the path of a profile in Docker\'s format, or "default"'
        ) from None


def compile_profile(path: str, text: bytes, machine: str, absent_calls: list[str]) -> bytes:
    """The program for the profile `text`, read from `path`, in a process with no capabilities."""
    try:
        return _compile(msgspec.json.decode(text, type=_Profile), machine, absent_calls)
    except (msgspec.DecodeError, ValueError) as error:
        raise PolicyError(f'seccomp: "{path}" is not a usable Docker profile: {error}') from None


def _compile(profile: _Profile, machine: str, absent_calls: list[str]) -> bytes:
    library = _libseccomp()
    table = numbers(machine)
    default = _action(profile.default_action, profile.default_errno_ret)
    compiler = library.SyscallFilter(default)
    absent = {table[name] for name in absent_calls}
    newest = -1
    for rule in profile.syscalls or ():
        action = _action(rule.action, rule.errno_ret)
        names = [rule.name] if rule.name else rule.names
        if not names or (rule.name and rule.names):
            raise ValueError('each entry of "syscalls" needs either "names" or "name"')
        # As in Docker, an unknown name is skipped: profiles list those of every architecture.
        known = {name: table[name] for name in names if name in table}
        newest = max([newest, *known.values()])
        if not _applies(rule, machine):
            continue
        if action in _FATAL:
            absent -= set(known.values())
        for name, number in known.items():
            if action != default:  # libseccomp refuses a rule that changes nothing.
                _add(library, compiler, action, name, number, rule.args or [])
    # As in Docker, a call newer than an allowlist seems absent rather than forbidden.
    end = newest + 1 if _is_errno(default) and newest >= 0 else _X32
    program = _preamble(absent, end) + _export(compiler)
    if len(program) > bpf.MOST_INSTRUCTIONS * bpf.INSTRUCTION.size:
        raise ValueError(f"it needs more than the kernel's {bpf.MOST_INSTRUCTIONS} instructions")
    return program


def _libseccomp() -> Any:
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise Unavailable(
            f"seccomp: a profile of your own needs libseccomp ({error}); install the system's "
            'libseccomp2 or libseccomp package and pyseccomp, or use seccomp="default"'
        ) from None
    return pyseccomp


def _action(name: str, code: int | None) -> int:
    if name not in _ACTIONS:
        raise ValueError(f'the action "{name}" is not one of {", ".join(_ACTIONS)}')
    action = _ACTIONS[name]
    if action in (bpf.ERRNO, bpf.TRACE):
        action |= errno.EPERM if code is None else code
    return action


def _is_errno(action: int) -> bool:
    return action & ~0xFFFF == bpf.ERRNO


def _applies(rule: _Rule, machine: str) -> bool:
    def version(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    arch, kernel = _ARCHES[machine], version(os.uname().release)
    needs, bars = rule.includes or _Condition(), rule.excludes or _Condition()
    return not (
        needs.caps
        or (needs.arches and arch not in needs.arches)
        or (needs.min_kernel and kernel < version(needs.min_kernel))
        or (bars.arches and arch in bars.arches)
        or (bars.min_kernel and kernel >= version(bars.min_kernel))
    )


def _add(
    library: Any, compiler: Any, action: int, name: str, number: int, arguments: list[_Argument]
) -> None:
    tests = []
    for each in arguments:
        if max(each.value, each.value_two) >= 2**64:
            raise ValueError(f'a value in the rule for "{name}" does not fit in 64 bits')
        operator = getattr(library, each.op.removeprefix("SCMP_CMP_"))
        tests.append(library.Arg(each.index, operator, each.value, each.value_two))
    # As in Docker: all tests must hold, unless an argument is tested twice; then any one will do.
    repeated = len({each.index for each in arguments}) < len(arguments)
    try:
        for together in [[test] for test in tests] if repeated else [tests]:
            compiler.add_rule(action, number, *together)
    except OSError as error:
        clash = error.errno == errno.EEXIST
        cause = "contradicts an earlier one" if clash else f"is refused ({error.strerror})"
        raise ValueError(f'the rule for "{name}" {cause}') from None


def _preamble(absent: set[int], end: int) -> bytes:
    """Answer ENOSYS for the calls in `absent` and those numbered `end` or more.

    Between two errors the kernel takes the later program's, so the profile's EPERM would replace
    the guards' ENOSYS, and the C library would no longer fall back from clone3 to clone.
    """
    tests = [*((bpf.EQUALS, number) for number in sorted(absent)), (bpf.AT_LEAST, end)]
    pack = bpf.INSTRUCTION.pack
    answer = pack(bpf.RETURN, 0, 0, bpf.ERRNO | errno.ENOSYS)
    jumps = (pack(operator, 0, 1, number) + answer for operator, number in tests)
    return pack(bpf.LOAD, 0, 0, bpf.NUMBER) + b"".join(jumps)


def _export(compiler: Any) -> bytes:
    with open(calls.memfd_create("seccomp"), "w+b", buffering=0) as file:
        compiler.export_bpf(file)
        file.seek(0)
        return file.read()
