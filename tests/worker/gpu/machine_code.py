"""Reads Hopper's machine code for a race that ptxas before 13.3 can make."""

import re
import subprocess

import triton

_WIDTHS = {"128": 4, "4": 4, "64": 2, "WIDE": 2, "2": 2}


def writes_to_busy_operands(cubin_path):
    """The instructions that write a register which an unfinished warpgroup product may still read."""
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin_path]
    return racing(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def racing(listing):
    """It goes through the code in order, and twice through each loop."""
    code, labels = [], {}
    for line in listing.splitlines():
        if found := re.match(r"(\.L_\w+):", line):
            labels[found[1]] = len(code)
        elif found := re.match(r"\s*/\*\w+\*/\s+(?:@\S+\s+)?(\S+) ?(.*?) ?;", line):
            code.append((found[1], found[2].split(", ")))

    def registers(operand, count):
        return set(range(int(operand[1:]), int(operand[1:]) + count)) if re.fullmatch(r"R\d+", operand) else set()

    groups, repeated, at, writes = [set()], set(), 0, []  # the last group is not committed yet
    while at < len(code):
        (name, operands), at = code[at], at + 1
        if "GMMA" in name:
            groups[-1] |= registers(operands[1], 4)
            groups += [set()] * ("gsb0" in operands)
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif name == "BRA" and at not in repeated:
            repeated.add(at)
            at = min(at, labels[re.search(r"\.L_\w+", operands[-1])[0]])
        elif registers(operands[0], max(_WIDTHS.get(part, 1) for part in name.split("."))) & set().union(*groups):
            writes.append(f"{name} {', '.join(operands)}")
    return writes
