"""A module's global names: what they stand for, and renaming them with its layout left as it is."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_Mention = ast.Name | ast.alias | ast.Global | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True)
class Globals:
    own: set[str]
    """What the module defines."""
    borrowed: dict[str, str]
    """For each other name that it uses, the dotted path of that import or builtin."""

    def clashes(self, other: "Globals") -> set[str]:
        """Those that this module must give up to share a file with `other`."""
        aliases = {
            name
            for name, path in self.borrowed.items()
            if path not in (name, f"builtins.{name}")
            and (name in other.own or other.borrowed.get(name, path) != path)
        }
        return aliases | (self.own & {*other.own, *other.borrowed})


def globals_of(source: str) -> Globals:
    tree = ast.parse(source)
    paths = {
        alias: _path(statement, alias)
        for statement in ast.walk(tree)
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
    }
    own, borrowed = set(), {}
    for node, name in _mentions(tree, frozenset(), frozenset()):
        if isinstance(node, ast.alias):
            borrowed[name] = paths[node]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            borrowed.setdefault(name, f"builtins.{name}")
        else:
            own.add(name)
    return Globals(own, {name: path for name, path in borrowed.items() if name not in own})


def renamed(source: str, names: dict[str, str]) -> str:
    tree = ast.parse(source)
    lines = source.encode().split(b"\n")  # The syntax tree counts columns in bytes.
    mentions = [each for each in _mentions(tree, frozenset(), frozenset()) if each[1] in names]
    mentions.sort(key=lambda each: (each[0].lineno, each[0].col_offset))
    for node, old in reversed(mentions):
        row, column, new = node.lineno - 1, node.col_offset, names[old]
        pattern, text = rf"\b{old}\b", new
        if isinstance(node, ast.alias):
            pattern, text = rf"{node.name}(\s+as\s+{old})?", f"{node.name} as {new}"
            node.asname = new
        elif isinstance(node, ast.Global):
            node.names[node.names.index(old)] = new
        elif isinstance(node, ast.Name):
            node.id = new
        else:
            node.name = new
        head, tail = lines[row][:column], lines[row][column:]
        lines[row] = head + re.sub(pattern.encode(), text.encode(), tail, count=1)
    with contextlib.suppress(SyntaxError, UnicodeDecodeError):
        edited = b"\n".join(lines).decode()
        if ast.dump(ast.parse(edited)) == ast.dump(tree):
            return edited
    # Python 3.11 misplaces some names inside f-strings. The meaning matters more than the layout.
    return ast.unparse(tree) + "\n"


def _path(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(statement, ast.ImportFrom):
        return f"{statement.module}.{alias.name}"
    return alias.name if alias.asname else alias.name.partition(".")[0]


def _names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AsyncFunctionDef(name=name):
            return [name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
        case ast.Global():
            return list(node.names)
    return []


def _mentions(
    node: ast.AST, here: frozenset[str], nested: frozenset[str]
) -> Iterator[tuple[_Mention, str]]:
    """`here` are the names that are not global in this scope; `nested`, in functions inside it."""
    if isinstance(node, _Mention):
        yield from ((node, name) for name in _names(node) if name not in here)
    inside = _inside(node)
    for child in _children(node):
        if child not in inside:
            yield from _mentions(child, here, nested)
    local, declared = _bindings(inside)
    if isinstance(node, _Function):
        local |= {each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)}
    here = (nested | local) - declared
    for child in inside:
        # A class's own names do not reach its methods.
        yield from _mentions(child, here, nested if isinstance(node, ast.ClassDef) else here)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from ast.iter_child_nodes(child) if isinstance(child, ast.comprehension) else [child]


def _inside(node: ast.AST) -> list[ast.AST]:
    """The children that run in a scope of its own. Defaults and decorators, for one, do not."""
    if isinstance(node, _Function | ast.ClassDef):
        return [node.body] if isinstance(node, ast.Lambda) else list(node.body)
    if isinstance(node, _Comprehension):
        return [child for child in _children(node) if child is not node.generators[0].iter]
    return []


def _bindings(nodes: Iterable[ast.AST]) -> tuple[set[str], set[str]]:
    """The names that a scope binds, and those that it declares global."""
    local: set[str] = set()
    declared: set[str] = set()
    waiting = list(nodes)
    while waiting:
        match node := waiting.pop():
            case ast.Global():
                declared.update(node.names)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                local.add(name)
            case ast.Name(ctx=ast.Load()):
                pass
            case _:
                local.update(_names(node))
        inside = _inside(node)
        waiting += [child for child in _children(node) if child not in inside]
    return local, declared
