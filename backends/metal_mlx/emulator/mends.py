"""Mends the two things that Metal allows and clang refuses, where clang's errors point at them."""

import re

# `c ? a : b`, where `a` and `b` are vectors or structs in different address spaces.
_MIXED_SPACES = r"incompatible operand types \((?!.*\*).*(?:address_space|device|threadgroup)"
# A cast between half and bfloat.
_SHORT_FLOAT = r"(?:'[^']*' \(aka )?'[^'*]*(?:_Float16|__bf16)[^'*<]*'\)?"
_SHORT_CAST = rf"[\w -]+ from {_SHORT_FLOAT} to {_SHORT_FLOAT} is not allowed"
_ERROR = re.compile(r"((?:\{\d+:\d+-\d+:\d+\})+): error: (.*)")


def is_mendable(message: str) -> bool:
    return bool(re.match(f"{_MIXED_SPACES}|{_SHORT_CAST}", message))


def mended(unit: str, diagnostics: str) -> str:
    """`unit` with the operands at fault wrapped in a call. No text moves to another line."""
    insertions = set()
    for ranges, message in _ERROR.findall(diagnostics):
        places = [(int(line), int(column)) for line, column in re.findall(r"(\d+):(\d+)", ranges)]
        # Inside a macro both ranges are those of its use, and nothing can be done.
        if len(places) != 4 or places[:2] == places[2:]:
            continue
        if re.match(_MIXED_SPACES, message):
            insertions |= set(zip(places, (b" emu::copied(", b")") * 2, strict=True))
        elif re.match(_SHORT_CAST, message):
            insertions |= set(zip(places[2:], (b" emu::castable(", b")"), strict=True))
    lines = unit.encode().split(b"\n")
    for (line, column), text in sorted(insertions, reverse=True):
        lines[line - 1] = lines[line - 1][: column - 1] + text + lines[line - 1][column - 1 :]
    return b"\n".join(lines).decode()
