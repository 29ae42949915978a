"""Reads the unoptimised LLVM IR that clang prints: only as much as instrument.py needs."""

import re
from dataclasses import dataclass, field
from functools import cached_property

NAME = r'(?:[-\w.$]+|"[^"]*")'

_METADATA = re.compile(r"^!(\d+) = (?:distinct )?!DI(\w+)\((.*)\)$", re.MULTILINE)
_ATTACHMENT = re.compile(r",? ![\w.]+ !\d+")
# Promises about pointers and values that a faulty kernel breaks, and that must not be relied on.
_PROMISE = re.compile(r" (?:inbounds|nuw|nsw|exact|noundef|nonnull|dereferenceable\w*\(\d+\))(?= )")
_CALL = re.compile(rf"\bcall .*?@({NAME})\((.*)\)")
_BRACKETS = {"(": 1, "[": 1, "{": 1, "<": 1, ")": -1, "]": -1, "}": -1, ">": -1}


def operands(text: str) -> list[str]:
    """`text` split at the commas that are outside all brackets and quotes."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(r'"[^"]*"|[][(){}<>,]', text):
        depth += _BRACKETS.get(token[0], 0)
        if token[0] == "," and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()] if text else []


def leading_type(operand: str) -> str:
    if simple := re.match(rf"ptr addrspace\(\d\)|%{NAME}|\w+", operand):
        return simple[0]
    depth = 0
    for token in re.finditer(r'"[^"]*"|[][(){}<>]', operand):
        depth += _BRACKETS.get(token[0], 0)
        if depth == 0:
            return operand[: token.end()]
    raise ValueError(f"no type starts {operand!r}")


def size_of(type_: str) -> str:
    return f"i64 ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)"


@dataclass
class Instruction:
    """Or a label."""

    text: str
    file: str
    line: int
    result: str = field(init=False)
    opcode: str = field(init=False)
    rest: str = field(init=False)
    callee: str = field(init=False, default="")
    arguments: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.result, _, operation = (
            self.text.partition(" = ") if self.text.startswith("%") else ("", "", self.text)
        )
        self.opcode, _, rest = operation.partition(" ")
        self.rest = rest.removeprefix("volatile ")
        if self.opcode == "call" and (call := _CALL.search(operation)):
            self.callee, self.arguments = call[1], operands(call[2])

    @property
    def label(self) -> str:
        return self.opcode[:-1] if self.opcode.endswith(":") else ""


@dataclass
class Function:
    name: str
    definition: str
    parameters: list[str]
    body: list[Instruction] = field(default_factory=list)


@dataclass
class Module:
    declarations: list[str]
    functions: dict[str, Function]

    @cached_property
    def _structs(self) -> dict[str, str]:
        parts = (declaration.partition(" = type ") for declaration in self.declarations)
        return {name: members for name, _, members in parts if members}

    def scalar_types(self, type_: str) -> set[str]:
        """Those that `type_` is made of, at any depth."""
        found: set[str] = set()
        for name in re.findall(rf"%{NAME}|[a-z]\w+", type_):
            found |= self.scalar_types(self._structs[name]) if name in self._structs else {name}
        return found


def _locations(text: str) -> dict[str, tuple[str, int]]:
    nodes = {number: (kind, fields) for number, kind, fields in _METADATA.findall(text)}

    def value(node: str, key: str) -> str:
        found = re.search(rf'\b{key}: [!"]?([^",]*)', nodes[node][1])
        return found[1] if found else ""

    def file(scope: str) -> str:
        node = value(scope, "file")
        return value(node, "filename") if node else ""

    scopes = {n: value(n, "scope") for n, (kind, _) in nodes.items() if kind == "Location"}
    files = {scope: file(scope) for scope in set(scopes.values())}
    return {node: (files[scope], int(value(node, "line"))) for node, scope in scopes.items()}


def parse(text: str) -> Module:
    """The module without its target, attributes and metadata."""
    locations = _locations(text)
    module = Module([], {})
    function = None
    for raw in text.split("\n"):
        if not raw or raw.startswith(("!", ";", "target ", "attributes ")):
            continue
        line = _PROMISE.sub("", _ATTACHMENT.sub("", raw)).strip()
        if line.startswith("define "):
            found = re.search(rf"@({NAME})\((.*)\)", line)
            assert found
            names = [parameter.rpartition(" ")[2] for parameter in operands(found[2])]
            function = module.functions[found[1]] = Function(found[1], line, names)
        elif function is None:
            module.declarations.append(line)
        elif line == "}":
            function = None
        else:
            node = re.search(r"!dbg !(\d+)", raw)
            function.body.append(Instruction(line, *(locations[node[1]] if node else ("", 0))))
    return module
