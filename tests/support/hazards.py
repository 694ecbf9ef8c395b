"""Screens a Hopper kernel's machine code for a race with its own asynchronous matmuls.

A wgmma may take its left operand from registers, and goes on reading them until a later wait. No
instruction may write them before that. Forward branches are not followed, so this is a
screen and not a proof.
"""

import re
import subprocess
import tempfile
from collections import deque

import triton

LINE = re.compile(r"^(?:(\.L\w+):|\s+/\*\w+\*/\s+(?:@\S+\s+)?([^;]+);)", re.M)
OPERAND_REGISTERS = 4


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def in_running_order(listing):
    """The instructions, with each loop twice: a matmul of one turn may still run in the next."""
    instructions, starts = [], {}
    for label, instruction in LINE.findall(listing):
        if label:
            starts[label] = len(instructions)
            continue
        instructions.append(instruction.strip())
        target = re.match(r"BRA\b.*\((\.L\w+)\)", instruction)
        if target and target[1] in starts:
            instructions += instructions[starts[target[1]] :]
    return instructions


def racing_writes(instructions):
    groups, found = deque([set()]), []  # registers being read; the last group is still open
    for instruction in instructions:
        opcode, *operands = instruction.replace(",", " ").split()
        if "GMMA" in opcode:
            groups[-1] |= _registers(operands[1], OPERAND_REGISTERS)
            if "gsb0" in operands:
                groups.append(set())
        elif opcode == "WARPGROUP.DEPBAR.LE":
            while len(groups) - 1 > int(operands[1], 16):
                groups.popleft()
        elif operands and _registers(operands[0], _width(opcode)) & set().union(*groups):
            found.append(instruction)
    return found


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _width(opcode):
    """How many registers an instruction writes."""
    modifiers = set(opcode.split(".")[1:])
    return 4 if modifiers & {"128", "4"} else 2 if modifiers & {"64", "2", "WIDE"} else 1
