"""Reads the CUDA module's machine code, which needs no GPU.

A `wgmma` product uses its registers until a later instruction waits for it. ptxas 13.0 can give
those registers to something else meanwhile, without a word. The result is a race that no sanitizer
reports, so `hazards` follows every path through a kernel to look for it.
"""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

PRODUCTS = ("HGMMA", "QGMMA")  # `wgmma` on 16-bit and on 8-bit floats


class Instruction(NamedTuple):
    address: int
    is_guarded: bool
    opcode: str
    operands: list[str]


class Products(NamedTuple):
    """The registers of the products that one wait hands back together."""

    sums: frozenset[int] = frozenset()
    factors: frozenset[int] = frozenset()


def tool_path():
    """A search path with cuobjdump and nvdisasm on it, or None."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (
        [Path(root, "cu13", "bin") for root in wheels.submodule_search_locations] if wheels else []
    )
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    return path if all(shutil.which(t, path=path) for t in ("cuobjdump", "nvdisasm")) else None


def dump(binary, *flags):
    path = tool_path()
    command = [shutil.which("cuobjdump", path=path), *flags, binary]
    environment = os.environ | {"PATH": path}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def stack_sizes(binary):
    """Bytes of stack for each (architecture, kernel). Kernels use it only to spill registers."""
    sizes = {}
    for part in dump(binary, "-res-usage").split("arch = sm_")[1:]:
        architecture = int(re.match(r"\d+", part)[0])
        for name, size in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", part):
            sizes[architecture, name] = int(size)
    return sizes


def parse(listing):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*) *([^;]*);", listing)
    return [
        Instruction(int(address, 16), bool(guard), opcode, operands.strip().split(", "))
        for address, guard, opcode, operands in lines
    ]


def disassemble(words, folder):
    """Hopper's instructions, from their bits. cuobjdump cannot read what an old NVRTC writes."""
    binary = folder / "code"
    binary.write_bytes(b"".join(word.to_bytes(16, "little") for word in words))
    command = [shutil.which("nvdisasm", path=tool_path()), "--binary", "SM90a", binary]
    return parse(subprocess.check_output(command, text=True))


def kernels(binary, architecture):
    """The name and the instructions of each kernel that is compiled for an architecture."""
    name = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # 90a takes in 90 too.
    for part in dump(binary, "-sass", "-arch", name).split("Function : ")[1:]:
        yield part.split()[0], parse(part)


def unwritten_descriptors(instructions):
    """The uniform registers that describe a memory access, although nothing writes them."""
    written, used = set(), set()
    for _, _, opcode, operands in instructions:
        if "UR" not in (text := " ".join(operands)):
            continue
        used.update(map(int, re.findall(r"\bdesc\[UR(\d+)\]", text)))
        if re.fullmatch(r"U?P\w", operands[0]):
            operands = operands[1:] or [""]
        if found := re.fullmatch(r"UR(\d+)", operands[0]):
            modifiers = opcode.split(".")
            count = 4 if "128" in modifiers else 2 if {"64", "WIDE"} & {*modifiers} else 1
            written.update(range(int(found[1]), int(found[1]) + count))
    # A descriptor is a pair, which starts on an even register.
    return {first for first in used if first % 2 or not {first, first + 1} <= written}


def triggers_only_on_request(instructions):
    """Whether no `griddepcontrol.launch_dependents` runs whatever the kernel's parameters say."""
    start = next(i for i, instruction in enumerate(instructions) if instruction.opcode == "ACQBULK")
    for _, is_guarded, opcode, _ in instructions[start:]:
        if opcode == "PREEXIT" or opcode.startswith("BRA"):
            return is_guarded or opcode != "PREEXIT"
    return True


def has_products(instructions):
    return any(instruction.opcode.startswith(PRODUCTS) for instruction in instructions)


def awaits_previous_kernel(instructions, may_read):
    """Whether `griddepcontrol.wait` comes before any use of global memory, and any exit."""
    steps = ["ACQBULK", "EXIT", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG"]
    steps += [] if may_read else ["LD", "LDG", "LDGSTS"]
    names = (instruction.opcode.split(".")[0] for instruction in instructions)
    return next(n for n in names if n in steps or n.startswith(("UTMA", "UBLK"))) == "ACQBULK"


def _registers(operand, count=1):
    found = re.findall(r"\bR(\d+)", operand)
    return frozenset(int(first) + i for first in found for i in range(count))


def _written(instruction):
    _, _, opcode, operands = instruction
    name, *modifiers = opcode.split(".")
    if name in ("SHFL", "LOP3", "ATOM", "ATOMG") and re.fullmatch(r"P\w", operands[0]):
        operands = operands[1:]
    if not operands[0].startswith("R") or name in ("WARPSYNC", "BAR", "NANOSLEEP"):
        return frozenset()
    if "128" in modifiers or (name == "LDSM" and "4" in modifiers):
        return _registers(operands[0], 4)
    is_pair = (
        {"64", "WIDE"} & {*modifiers}
        or opcode == "CS2R"
        or (name, modifiers[-1:]) == ("LDSM", ["2"])
    )
    return _registers(operands[0], 2 if is_pair else 1)


def _advance(groups, instruction):
    """The unfinished products after an instruction, oldest first. The last group is still open."""
    _, _, opcode, operands = instruction
    if opcode.startswith(PRODUCTS):
        columns = int(re.search(r"64x(\d+)x", opcode)[1])
        sums, factors = groups[-1]
        last = Products(
            sums | _registers(operands[0], columns // 2), factors | _registers(operands[1], 4)
        )
        return (*groups[:-1], last, Products()) if "gsb0" in operands else (*groups[:-1], last)
    if opcode.startswith("WARPGROUP.DEPBAR"):
        return groups[-1 - int(operands[1], 16) :]
    return groups


def _interferes(groups, instruction):
    if len(groups) == 1 and not groups[0].sums:
        return False
    if instruction.opcode.startswith(PRODUCTS):  # Products may share their sums.
        return any(_advance((Products(),), instruction)[0].sums & g.factors for g in groups)
    written = _written(instruction)
    used = written | _registers(" ".join(instruction.operands))
    return any(used & group.sums or written & group.factors for group in groups)


def hazards(instructions):
    """Instructions that can touch an unfinished product's sums, or overwrite its left factor."""
    index_of = {instruction.address: index for index, instruction in enumerate(instructions)}
    found, seen, waiting = set(), set(), [(0, (Products(),))]
    while waiting:
        state = index, groups = waiting.pop()
        if state in seen:
            continue
        seen.add(state)
        instruction = _, is_guarded, opcode, operands = instructions[index]
        assert not opcode.startswith(("BRX", "JMX", "CALL.ABS")), f"cannot follow {instruction}"
        if _interferes(groups, instruction):
            found.add(index)
        groups = _advance(groups, instruction)
        assert len(groups) < 10, f"nothing waits for the products before {instruction}"
        if opcode.startswith(("BRA", "CALL")):  # A subroutine starts no product.
            waiting.append((index_of[int(operands[-1], 16)], groups))
        is_end = opcode.startswith("RET") or (opcode in ("BRA", "EXIT") and len(operands) <= 1)
        if is_guarded or not is_end:
            waiting.append((index + 1, groups))
    return [instructions[index] for index in sorted(found)]


def is_serialised(instructions):
    """Whether ptxas gave up on overlapping the products, and waits for each one."""
    return all("gsb0" in i.operands for i in instructions if i.opcode.startswith(PRODUCTS))
