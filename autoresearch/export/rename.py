"""Renames a module's global names, and leaves its layout and all other text as they are."""

import ast
import re
from collections.abc import Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def renamed(source: str, names: dict[str, str]) -> str:
    lines = source.encode().split(b"\n")  # The syntax tree counts columns in bytes.
    places = _places(ast.parse(source), frozenset(names), frozenset(names))
    for row, column, name in sorted(places, reverse=True):
        head, tail = lines[row - 1][:column], lines[row - 1][column:]
        old, new = name.encode(), names[name].encode()
        lines[row - 1] = head + re.sub(rb"\b%b\b" % old, new, tail, count=1)
    return b"\n".join(lines).decode()


def _places(
    node: ast.AST, here: frozenset[str], nested: frozenset[str]
) -> Iterator[tuple[int, int, str]]:
    """`here` are the names that are global in this scope; `nested`, in functions inside it."""
    match node:
        case ast.Name(id=name) | ast.FunctionDef(name=name) if name in here:
            yield node.lineno, node.col_offset, name
    if isinstance(node, _FUNCTIONS):
        here = nested = nested - _bound(node)
    elif isinstance(node, ast.ClassDef):
        here = nested - _bound(node)  # A class's own names do not reach its methods.
    for child in ast.iter_child_nodes(node):
        yield from _places(child, here, nested)


def _bound(scope: ast.AST) -> set[str]:
    names = set()
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case _ if not isinstance(node, _FUNCTIONS):
                names |= _bound(node)
    return names
