"""Refuses what is valid C++ but not valid Metal 3.1, from clang's syntax tree."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .diagnostics import MOST_ERRORS, in_metal_terms, report
from .errors import CannotEmulate, compile_error
from .source import KernelText

Node = dict[str, Any]

_MOST_BUFFERS = 31
_FORBIDDEN = {
    "LambdaExpr": "lambda expressions are not supported in Metal 3.1",
    "GotoStmt": "'goto' is not supported in Metal",
    "CXXNewExpr": "'new' is not supported in Metal",
    "CXXDeleteExpr": "'delete' is not supported in Metal",
}
_CASTS = ("CStyleCastExpr", "CXXFunctionalCastExpr", "CXXReinterpretCastExpr", "CXXStaticCastExpr")
# Parents under which an object anywhere may be seen through a plain reference: it is copied, or it
# is the object of a method or an operator.
_TAKES_ANY_OBJECT = (
    "MemberExpr",
    "MSPropertyRefExpr",
    "CXXConstructExpr",
    "CXXTemporaryObjectExpr",
    "CXXOperatorCallExpr",
)
_NAMES_A_SPACE = re.compile(rb"\b(thread|device|constant|threadgroup|auto|decltype)\b")
_ALIAS_WITH_SPACE = re.compile(
    rb"(?:#\s*define|using)\s+(\w+)[^\n;]*\b(?:thread|device|constant|threadgroup)\b"
    rb"|typedef[^;]*\b(?:thread|device|constant|threadgroup)\b[^;]*\b(\w+)\s*;"
)
# The parts of a type that may hold any expression.
_ARGUMENTS_AND_SIZES = re.compile(r"\[.*\]|<.*>|decltype\(.*\)")
_ALIGNED_VECTOR = re.compile(r"^[^<]*emu::Vector<[\w ]+, \d+, false")
_LINE_MARK = re.compile(rb'^#line 1 "(\w+)"\n', re.MULTILINE)


def _type(node: Node) -> str:
    type_ = node.get("type", {})
    return str(type_.get("desugaredQualType") or type_.get("qualType", ""))


def _outer_type(node: Node) -> str:
    return _ARGUMENTS_AND_SIZES.sub("", _type(node))


def _space(node: Node) -> str:
    return _space_in(_outer_type(node))


def _space_in(type_: str) -> str:
    found = re.search(r"\b(device|threadgroup|constant)\b", in_metal_terms(type_))
    return found[1] if found else "thread"


def _own_space(variable: Node) -> str:
    """Where it lies itself, whatever it points to."""
    return _space_in(re.split(r"[*&]", _outer_type(variable))[-1])


def _offset(location: Node) -> int | None:
    """In the unit. What a macro expands to is placed where the macro was used."""
    offset: int | None = location.get("expansionLoc", location).get("offset")
    return offset


def _is_zero(node: Node) -> bool:
    if "castKind" in node or node["kind"] == "ParenExpr":
        return _is_zero(node["inner"][0])
    return node.get("value") in ("0", False)


def _is_vector_element(node: Node) -> bool:
    if node.get("kind") == "MemberExpr" and node["name"] in ("x", "y", "z", "w"):
        vector = node["inner"][0]
    elif node.get("kind") == "CXXOperatorCallExpr" and "Vector<" not in _type(node):
        vector = node["inner"][1]
    else:
        return False
    while vector["kind"] == "ImplicitCastExpr":
        vector = vector["inner"][0]
    return node["valueCategory"] == "lvalue" and bool(_ALIGNED_VECTOR.search(_type(vector)))


def _is_referred_to(lvalue: Node, parents: tuple[Node, ...]) -> bool:
    """Where an lvalue is read or made const, its parent is a cast."""
    user = next(parent for parent in reversed(parents) if parent["kind"] != "ParenExpr")
    if user["kind"] == "UnaryOperator":
        return bool(user["opcode"] == "&")
    # In a template that is not yet instantiated there are no casts, nor is anything resolved.
    resolved = "&" in _type(user) if user["kind"] == "VarDecl" else "dependent" not in _type(user)
    binds = user["kind"] in ("VarDecl", "CallExpr", "CXXMemberCallExpr")
    return binds and resolved and "const" not in _type(lvalue) + _type(user)


def _top_level(tree: str) -> Iterator[Node]:
    decoder, position = json.JSONDecoder(), 0
    while (position := tree.find("{", position)) >= 0:
        node, position = decoder.raw_decode(tree, position)
        yield node


class _Linter:
    def __init__(self, text: KernelText, unit: str) -> None:
        self._text = text
        self._unit = unit.encode()
        self._parts = [(mark.end(), mark[1].decode()) for mark in _LINE_MARK.finditer(self._unit)]
        self._aliases = {b"".join(names) for names in _ALIAS_WITH_SPACE.findall(self._unit)}
        self.errors: dict[str, None] = {}

    def visit(self, node: Node, parents: tuple[Node, ...]) -> None:
        if node.get("isImplicit") or node.get("name") == "emu_entry":
            return
        if problem := self._problem(node, parents):
            self._refuse(node, problem)
        for child in node.get("inner", ()):
            self.visit(child, (*parents, node))

    def _place(self, node: Node) -> tuple[str, int]:
        offset = _offset(node.get("loc") or node.get("range", {}).get("begin", {})) or 0
        start, part = max((p for p in self._parts if p[0] <= offset), default=self._parts[0])
        return part, self._unit.count(b"\n", start, offset) + 1

    def _refuse(self, node: Node, problem: str) -> None:
        self.errors[report(self._text, *self._place(node), problem)] = None

    def _beyond(self, node: Node, what: str) -> CannotEmulate:
        return CannotEmulate(report(self._text, *self._place(node), what, "not emulated"))

    def _problem(self, node: Node, parents: tuple[Node, ...]) -> str | None:
        kind = node.get("kind", "")
        if kind in ("GCCAsmStmt", "FileScopeAsmDecl", "AsmLabelAttr"):
            raise self._beyond(node, "assembly")
        if kind in _FORBIDDEN:
            return _FORBIDDEN[kind]
        if node.get("referencedDecl", {}).get("name") == "__syncthreads":  # Built in for NVPTX.
            return "use of undeclared identifier '__syncthreads'"
        if node.get("virtual"):
            return "virtual functions are not supported in Metal"
        if kind in ("VarDecl", "ParmVarDecl", "FieldDecl", "TypedefDecl", "TypeAliasDecl", *_CASTS):
            if wide := re.search(r"\b(double|long long)\b", _type(node)):
                return f"'{wide[1]}' is not supported in Metal"
            if self._lacks_space(node):
                return "pointer or reference type must have explicit address space qualifier"
        if kind == "VarDecl":
            return self._variable_problem(node, parents)
        if kind in ("CXXConstructExpr", "CXXTemporaryObjectExpr"):
            return self._constructor_problem(node)
        if _is_vector_element(node) and _is_referred_to(node, parents):
            return "a pointer or non-const reference cannot bind to a vector element"
        if "castKind" in node:
            return self._cast_problem(node, parents)
        return None

    def _lacks_space(self, node: Node) -> bool:
        written = _ARGUMENTS_AND_SIZES.sub("", node.get("type", {}).get("qualType", ""))
        if not re.search(r"[*&]", written) or _space(node) != "thread":
            return False
        # `thread` expands to nothing, so only the text can tell whether it is there.
        begin = node["range"]["begin"]
        last = node["inner"][0]["range"]["begin"] if "castKind" in node else node["loc"]
        start, end = _offset(begin), _offset(last)
        if start is None or end is None or "expansionLoc" in begin or "expansionLoc" in last:
            return False
        opening = max(self._unit.rfind(mark, 0, start) for mark in b";,({}")
        if node["kind"] in ("TypedefDecl", "TypeAliasDecl"):
            end = self._unit.find(b";", start)
        spelt = self._unit[opening + 1 : end + 1]
        if _NAMES_A_SPACE.search(spelt) or not re.search(rb"[*&]", spelt):
            return False
        return self._aliases.isdisjoint(re.findall(rb"\w+", spelt))

    def _variable_problem(self, node: Node, parents: tuple[Node, ...]) -> str | None:
        own_space = _own_space(node)
        functions = [p for p in parents if p["kind"] in ("FunctionDecl", "CXXMethodDecl")]
        constant = own_space == "constant" or node.get("constexpr")
        if not parents or parents[-1]["kind"] != "DeclStmt":
            in_class = any("Record" in p["kind"] or "ClassTemplate" in p["kind"] for p in parents)
            if own_space != "constant" and not (in_class and constant):
                return "program scope variable must reside in constant address space"
        elif own_space == "threadgroup":
            if functions and not self._is_kernel(functions[-1]):
                return "threadgroup variables can be declared only in a kernel function"
        elif node.get("storageClass") == "static" and not constant:
            # Then `static` is ours, and was meant for the other variable alone.
            if any(_own_space(other) == "threadgroup" for other in parents[-1]["inner"]):
                raise self._beyond(node, "a pointer declared with a threadgroup variable; split it")
            return "variables in function scope cannot be declared static"
        return None

    def _constructor_problem(self, node: Node) -> str | None:
        """A vector may be given too few scalars in braces, and only there."""
        vector = re.search(r"^(?:const )?emu::Vector<[\w ]+, (\d+),", _type(node))
        given = node.get("inner", [])
        if not vector or not given or len(given) == int(vector[1]):
            return None
        if any("Vector<" in _type(part) for part in given):
            return None
        if len(given) > 1 and not node.get("list"):
            return f"no matching constructor: {len(given)} values for a vector of {vector[1]}"
        if len(given) == 1 and node.get("list") and not _is_zero(given[0]):
            raise self._beyond(node, "one scalar in braces for a vector; use parentheses")
        return None

    def _is_kernel(self, function: Node) -> bool:
        name = _offset(function["loc"]) or 0
        opening = max(self._unit.rfind(mark, 0, name) for mark in b";}")
        return re.search(rb"\bkernel\b", self._unit[opening + 1 : name]) is not None

    def _cast_problem(self, node: Node, parents: tuple[Node, ...]) -> str | None:
        operand = node["inner"][0]
        implicit = node["kind"] == "ImplicitCastExpr" and not node.get("isPartOfExplicitCast")
        if node["castKind"] == "FloatingCast" and implicit:
            if "__bf16" in _type(node) or (
                "__bf16" in _type(operand) and "_Float16" in _type(node)
            ):
                types = f"'{_type(operand)}' to '{_type(node)}'"
                return f"cannot implicitly convert {types}: write the cast"
            return None
        if node["castKind"] != "AddressSpaceConversion":
            return None
        is_pointer = "*" in _outer_type(node)
        user = next(
            p for p in reversed(parents) if p["kind"] not in ("ImplicitCastExpr", "ParenExpr")
        )
        if implicit and user["kind"] in (("MemberExpr",) if is_pointer else _TAKES_ANY_OBJECT):
            return None
        if implicit and user["kind"] == "BinaryOperator" and user["opcode"] != "=":
            return None
        what = "pointer" if is_pointer else "reference"
        return (
            f"a {what} cannot change from the {_space(operand)} to the {_space(node)} address space"
        )


def lint(text: KernelText, unit: str, tree: str) -> None:
    """Raises MLX's compile error. `tree` is clang's JSON for `unit`."""
    if len(text.buffers) > _MOST_BUFFERS:
        problem = f"'buffer' attribute parameter is out of bounds: must be below {_MOST_BUFFERS}"
        raise compile_error(report(text, "signature", _MOST_BUFFERS + 2, problem))
    linter = _Linter(text, unit)
    for node in _top_level(tree):
        linter.visit(node, ())
    if linter.errors:
        raise compile_error("\n".join(list(linter.errors)[:MOST_ERRORS]))
