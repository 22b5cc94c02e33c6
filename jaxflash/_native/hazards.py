"""Looks for a fault of ptxas in the machine code of a Hopper kernel, with no disassembler.

A `wgmma` product uses its registers until a later instruction waits for it. ptxas can give them to
something else meanwhile, without a word, and the kernel is then wrong now and then.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_BYTES = 16  # of an instruction
_EXECUTABLE = 4  # among an ELF section's flags

# An instruction's lowest 9 bits.
_PRODUCT, _WARPGROUP = 0x1F0, 0x1C5
_CALL, _BRANCH, _EXIT, _RETURN = 0x144, 0x147, 0x14D, 0x150
_UNKNOWN_JUMPS = (0x143, 0x149, 0x14A, 0x14C)
# These hold something else where others name the register that they write.
_NO_DESTINATION = {0x02F, *range(0x080, 0x100), *range(0x140, 0x160), 0x1B2, 0x1C3, 0x1C4}
_ALWAYS = 7  # as a predicate
_MOST_GROUPS = 8


class _Group(NamedTuple):
    """The registers of the products that one wait hands back together, as a bit for each."""

    sums: int = 0
    factors: int = 0


def _bits(word: int, first: int, count: int) -> int:
    return word >> first & (1 << count) - 1


def functions_of(cubin: bytes) -> Iterator[list[int]]:
    (table,), (size, count) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<HH", cubin, 58),
    )
    for index in range(count):
        flags, _, start, length = struct.unpack_from("<4Q", cubin, table + index * size + 8)
        if flags & _EXECUTABLE:
            places = range(start, start + length, _BYTES)
            yield [int.from_bytes(cubin[at : at + _BYTES], "little") for at in places]


def _successors(index: int, word: int) -> list[int]:
    opcode = _bits(word, 0, 9)
    is_certain = _bits(word, 12, 4) == _bits(word, 87, 4) == _ALWAYS
    if opcode in (_EXIT, _RETURN):
        return [] if is_certain else [index + 1]
    if opcode not in (_BRANCH, _CALL):
        return [index + 1]
    distance = _bits(word, 16, 8) | _bits(word, 34, 48) << 8  # signed, in units of 4 bytes
    target = index + 1 + (distance - (distance >> 55 << 56)) // 4
    is_jump = opcode == _BRANCH and is_certain and _bits(word, 32, 2) == 0
    return [target] if is_jump else [target, index + 1]


def _step(groups: tuple[_Group, ...], word: int) -> tuple[tuple[_Group, ...], bool]:
    """The unfinished products after an instruction, oldest first, and whether it harms one."""
    opcode, destination = _bits(word, 0, 9), _bits(word, 16, 8)
    if opcode == _PRODUCT:
        sums = (1 << 4 * (_bits(word, 53, 5) + 1)) - 1 << destination
        factors = 0b1111 << _bits(word, 24, 8) if _bits(word, 10, 1) else 0
        last = _Group(groups[-1].sums | sums, groups[-1].factors | factors)
        ends_group = _bits(word, 84, 3) == 0
        after = (*groups[:-1], last, *[_Group()] * ends_group)
        return after, any(sums & group.factors for group in groups)
    if opcode == _WARPGROUP and _bits(word, 47, 1):
        return groups[-1 - _bits(word, 72, 3) :], False
    # A product's registers come in aligned fours, so the first of a wider write tells.
    written = 0 if opcode in _NO_DESTINATION else 1 << destination
    return groups, any(written & (group.sums | group.factors) for group in groups)


def in_function(words: list[int]) -> list[int]:
    """The instructions that may write an unfinished product's registers, or cannot be followed."""
    if not any(_bits(word, 0, 9) == _PRODUCT for word in words):
        return []
    found, seen = set(), set()
    waiting: list[tuple[int, tuple[_Group, ...]]] = [(0, (_Group(),))]
    while waiting:
        state = index, before = waiting.pop()
        if state in seen or not 0 <= index < len(words):
            continue
        seen.add(state)
        groups, is_harmful = _step(before, words[index])
        is_lost = len(groups) > _MOST_GROUPS or _bits(words[index], 0, 9) in _UNKNOWN_JUMPS
        if is_harmful or is_lost:
            found.add(index)
        if not is_lost:
            waiting += [(after, groups) for after in _successors(index, words[index])]
    return sorted(found)


def any_in(cubin: bytes) -> bool:
    return any(map(in_function, functions_of(cubin)))
