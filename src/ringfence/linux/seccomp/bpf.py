"""A small assembler from decision graphs to classic BPF over `struct seccomp_data`."""

import struct

KILL_PROCESS = 0x80000000
KILL_THREAD = 0
TRAP = 0x00030000
ERRNO = 0x00050000
TRACE = 0x7FF00000
LOG = 0x7FFC0000
ALLOW = 0x7FFF0000

NUMBER, ARCH = 0, 4
EQUALS, AT_LEAST, HAS_BITS = 0x15, 0x35, 0x45
INSTRUCTION = struct.Struct("=HBBI")
LOAD, RETURN = 0x20, 0x06
_AND, _JUMP = 0x54, 0x05
_NEAR = 250  # A test jumps at most 255 instructions.
MOST_INSTRUCTIONS = 4096


class Test:
    """Compare a word with `value`: the word at offset `load`, or else the one last loaded."""

    __slots__ = ("load", "mask", "no", "operator", "value", "yes")

    def __init__(
        self,
        load: int | None,
        operator: int,
        value: int,
        yes: "Decision",
        no: "Decision",
        mask: int = 0,
    ) -> None:
        self.load, self.operator, self.value, self.yes, self.no = load, operator, value, yes, no
        self.mask = mask
        """If set, only these bits of the word are loaded."""


Decision = Test | int
"""A further test, or the action to return."""


def low(argument: int) -> int:
    """The offset of an argument's low half: all that the kernel reads of an `int`."""
    return 16 + 8 * argument


def high(argument: int) -> int:
    return low(argument) + 4


def one_of(
    load: int, values: tuple[int, ...], yes: Decision, no: Decision, mask: int = 0
) -> Decision:
    for value in reversed(values[1:]):
        no = Test(None, EQUALS, value, yes, no)
    return Test(load, EQUALS, values[0], yes, no, mask)


def by_number(decisions: list[Decision]) -> Decision:
    """Choose `decisions[number]`, or the last for a number past the end.

    It is a binary search over runs of equal decisions. It reads nothing but the number, so the
    kernel can tell which calls are always allowed, and never runs the program for those.
    """
    starts = [0]
    loners: list[list[int]] = [[]]  # A lone number inside a run takes one test instead of two.
    for number in range(1, len(decisions)):
        current = decisions[starts[-1]]
        if decisions[number] == current:
            continue
        if current in decisions[number + 1 : number + 3]:
            loners[-1].append(number)
        else:
            starts.append(number)
            loners.append([])

    def search(first: int, end: int) -> Decision:
        if end - first > 1:
            middle = (first + end) // 2
            return Test(None, AT_LEAST, starts[middle], search(middle, end), search(first, middle))
        decision = decisions[starts[first]]
        for number in loners[first]:
            decision = Test(None, EQUALS, number, decisions[number], decision)
        return decision

    root = search(0, len(starts))
    if isinstance(root, Test) and (len(starts) > 1 or loners[0]):
        root.load = NUMBER
    return root


def assemble(root: Decision) -> bytes:
    """The program for a graph, in which a shared decision appears once."""
    backwards: list[bytes] = []  # Jumps only go forwards, so targets are laid down first.
    placed: dict[Decision, int] = {}

    def within_reach(target: int) -> int:
        if len(backwards) - target <= _NEAR:
            return target
        backwards.append(INSTRUCTION.pack(_JUMP, 0, 0, len(backwards) - target))
        return len(backwards)

    def place(decision: Decision) -> int:
        if decision not in placed:
            if isinstance(decision, int):
                backwards.append(INSTRUCTION.pack(RETURN, 0, 0, decision))
            else:
                yes, no = place(decision.yes), place(decision.no)
                yes, no = within_reach(yes), within_reach(no)
                here = len(backwards)
                jump = INSTRUCTION.pack(decision.operator, here - yes, here - no, decision.value)
                backwards.append(jump)
                if decision.mask:
                    backwards.append(INSTRUCTION.pack(_AND, 0, 0, decision.mask))
                if decision.load is not None:
                    backwards.append(INSTRUCTION.pack(LOAD, 0, 0, decision.load))
            placed[decision] = len(backwards)
        return placed[decision]

    place(root)
    return b"".join(reversed(backwards))
