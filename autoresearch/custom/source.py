"""The text of a user's file: the part that some names need, and running it."""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from autoresearch.export.rename import Globals, globals_of

_PREFIX = "autoresearch_task_"
FRAMEWORKS = {"torch", "triton", "mlx"}
"""Those that the parent never imports."""


def needed_for(source: str, names: Iterable[str]) -> str:
    """The top-level statements that define or change `names`, and those that these need.

    So a baseline makes no example inputs, and the parent runs a task's class without torch.
    """
    statements = [each for each in ast.parse(source).body if not _is_left_out(each)]
    facts = {each: globals_of(ast.unparse(each)) for each in statements}
    imported = {name for each in statements for name in _imported(each)}
    wanted, kept = set(names), set[ast.stmt]()
    while found := [
        each
        for each in statements
        if each not in kept and wanted & (_bound(each, facts[each]) | (_changed(each) - imported))
    ]:
        kept.update(found)
        wanted.update(name for each in found for name in facts[each].borrowed)
    text = _text(source, [each for each in statements if each in kept])
    return _with_quoted_annotations(text) if "__future__" in imported_packages(source) else text


def imported_packages(source: str) -> set[str]:
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found.add((node.module or "").partition(".")[0])
    return found


def module_name(source: str) -> str:
    return _PREFIX + hashlib.sha256(source.encode()).hexdigest()[:16]


def executed(source: str, file: str = "") -> dict[str, Any]:
    """The globals of a new module with this text. `file` is what it sees as `__file__`."""
    name = module_name(source)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file or f"{name}.py"
    linecache.cache[f"{name}.py"] = (len(source), None, source.splitlines(True), f"{name}.py")
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def _is_left_out(statement: ast.stmt) -> bool:
    """`best.py` holds the rest in a function, where nothing can be imported from the future."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'"
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _with_quoted_annotations(source: str) -> str:
    """In place of `from __future__ import annotations`."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if (own := getattr(node, field, None)) and not isinstance(own, ast.Constant):
                setattr(node, field, ast.Constant(ast.unparse(own)))
    return ast.unparse(tree) + "\n"


def _imported(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return set()
    aliases = (node for node in ast.walk(statement) if isinstance(node, ast.alias))
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _bound(statement: ast.stmt, facts: Globals) -> set[str]:
    return facts.own | _imported(statement)


def _changed(statement: ast.stmt) -> set[str]:
    """The `a` of `a.b = ...`, `a[b] = ...` and `a.b()`, outside any function."""
    match statement:
        case ast.Assign(targets=targets):
            return {name for target in targets for name in _root(target)}
        case (
            ast.AugAssign(target=target) | ast.Expr(value=ast.Call(func=ast.Attribute() as target))
        ):
            return _root(target)
        case ast.If() | ast.For() | ast.While() | ast.With() | ast.Try():
            inner = (node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.stmt))
            return {name for each in inner for name in _changed(each)}
    return set()


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _text(source: str, statements: list[ast.stmt]) -> str:
    lines, text, spaced = source.split("\n"), "", False
    for statement in statements:
        decorators = getattr(statement, "decorator_list", [])
        first = min(node.lineno for node in (statement, *decorators))
        own = "\n".join(lines[first - 1 : statement.end_lineno])
        if len(ast.parse(own).body) > 1:  # It shares its line with another.
            own = ast.unparse(statement)
        block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        text += "\n\n" * (block or spaced) + own + "\n"
        spaced = block
    return text.lstrip("\n")
