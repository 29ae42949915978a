"""The static screen: refuses, before anything runs, what a kernel has no use for.

It stops accidents and the usual tricks early, with a line number. Verdicts do not rest on it.
"""

import ast
from collections.abc import Iterator

from autoresearch.backend import Backend
from autoresearch.catalogue import helper_import
from autoresearch.kernel import Kernel, refusal

STANDARD_IMPORTS = (
    "__future__",
    "collections",
    "dataclasses",
    "enum",
    "functools",
    "itertools",
    "math",
    "operator",
    "textwrap",
    "typing",
)
_BUILTINS = frozenset(
    "breakpoint compile delattr eval exec globals locals open setattr vars".split()
)
# Ways from an allowed module to the interpreter's frames, or to a module that is not allowed.
_ATTRIBUTES = frozenset(
    "attrgetter methodcaller get_type_hints ag_frame cr_frame gi_frame tb_frame f_back f_builtins "
    "f_globals f_locals builtins ctypeslib gc importlib inspect multiprocessing os subprocess sys "
    "threading".split()
)
_HARMLESS_DUNDERS = frozenset({"__init__", "__name__", "__doc__", "__version__"})
# Hand-made layers use this one to draw their bias as torch's do.
_HARMLESS_PRIVATE = _HARMLESS_DUNDERS | {"_calculate_fan_in_and_fan_out"}
# Catching these cannot hide a failed compile or launch.
_HARMLESS_ERRORS = frozenset(
    {"AttributeError", "ImportError", "IndexError", "KeyError", "ModuleNotFoundError"}
)


def screen(kernel: Kernel, backend: Backend) -> None:
    """Raise a `Rejection` for the first line of `kernel` that is not allowed."""
    body = [part for part in ast.parse(kernel.source).body if not _is_main_block(part)]
    nodes = [node for part in body for node in ast.walk(part)]
    rules = _Rules(backend, nodes)
    objections = [
        (getattr(node, "lineno", 1), reason) for node in nodes for reason in rules.object_to(node)
    ]
    lines = kernel.source.split("\n")
    for line in backend.helpers:
        paths = {path for _, _, path in _imports(ast.parse(line).body[0])}
        objections += [
            (node.lineno, f"write this import unindented and alone, as `{line}`")
            for node in nodes
            if isinstance(node, ast.stmt)
            and any(path in paths for _, _, path in _imports(node))
            and not helper_import(line).match(lines[node.lineno - 1])
        ]
    if objections:
        raise refusal(kernel.name, *min(objections))


class _Rules:
    def __init__(self, backend: Backend, nodes: list[ast.AST]) -> None:
        self._backend = backend
        lines = (ast.parse(line).body[0] for line in backend.helpers)
        self._helpers = {path for line in lines for _, _, path in _imports(line)}
        self._imported = {name: path for node in nodes for name, path, _ in _imports(node)}
        self._literal_getattrs = {
            node.func
            for node in nodes
            if isinstance(node, ast.Call)
            and len(node.args) > 1
            and isinstance(node.args[1], ast.Constant)
        }

    def object_to(self, node: ast.AST) -> Iterator[str]:
        for _, _, path in _imports(node):
            if not _within(path, STANDARD_IMPORTS + self._backend.allowed_imports):
                allowed = ", ".join(self._backend.allowed_imports + STANDARD_IMPORTS)
                yield f"a kernel may not import {path}; it may import {allowed}"
            elif path.endswith("*"):
                yield "import names one by one, not with *"
            elif not (path.startswith("__future__") or path in self._helpers):
                yield from self._object_to_path(path)
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if name in _BUILTINS:
                yield f"a kernel may not use {name}()"
            case ast.Name(id="getattr") if node not in self._literal_getattrs:
                yield "a kernel may use getattr() only with a name in quotes"
            case ast.Name(id=name, ctx=context) if name.startswith("__") and name.endswith("__"):
                harmless = name in _HARMLESS_DUNDERS and isinstance(context, ast.Load)
                if not harmless and name not in ("__all__", "__slots__"):
                    yield f"a kernel may not use {name}"
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=name), *_]):
                yield from self._object_to_attribute(owner, str(name))
            case ast.Attribute(value=owner, attr=name, ctx=context):
                yield from self._object_to_attribute(owner, name)
                if not isinstance(context, ast.Load) and (changed := self._path(node)):
                    yield f"a kernel may not change {changed}"
            case ast.ExceptHandler() if _swallows_failures(node):
                yield (
                    "this `except` would hide a failed kernel behind a fallback; let the error "
                    "through, and declare what the kernel serves in `supports`"
                )

    def _object_to_attribute(self, owner: ast.expr, name: str) -> Iterator[str]:
        own = isinstance(owner, ast.Name) and owner.id == "self" and not name.startswith("__")
        if not own and _is_off_limits(name):
            yield f"a kernel may not use the attribute {name}"
        elif path := self._path(owner):
            yield from self._object_to_path(f"{path}.{name}")

    def _object_to_path(self, path: str) -> Iterator[str]:
        if _within(path, self._backend.refused_names) or any(map(_is_off_limits, path.split("."))):
            yield f"a kernel may not use {path}"

    def _path(self, node: ast.AST) -> str | None:
        """The dotted name of `node`, if it starts at an import."""
        names = []
        while isinstance(node, ast.Attribute):
            names.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self._imported:
            return ".".join([self._imported[node.id], *reversed(names)])
        return None


def _imports(node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """For each import: the name that it binds, what that name is, and what it loads."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            root = alias.name.partition(".")[0]
            yield alias.asname or root, alias.name if alias.asname else root, alias.name
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            path = f"{'.' * node.level}{node.module or ''}.{alias.name}"
            yield alias.asname or alias.name, path, path


def _within(path: str, roots: tuple[str, ...]) -> bool:
    return any(path == root or path.startswith(root + ".") for root in roots)


def _is_off_limits(name: str) -> bool:
    return name in _ATTRIBUTES or (name.startswith("_") and name not in _HARMLESS_PRIVATE)


def _is_main_block(statement: ast.stmt) -> bool:
    """`if __name__ == "__main__":` never runs in a worker, so it may hold a demonstration."""
    return (
        isinstance(statement, ast.If)
        and not statement.orelse
        and ast.unparse(statement.test) == "__name__ == '__main__'"
    )


def _swallows_failures(handler: ast.ExceptHandler) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    harmless = all(isinstance(kind, ast.Name) and kind.id in _HARMLESS_ERRORS for kind in caught)
    returns = any(isinstance(node, ast.Return) for node in ast.walk(handler))
    return not harmless and (returns or not isinstance(handler.body[-1], ast.Raise))
