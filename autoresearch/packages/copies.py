"""Copies of our modules under another name, so that an export's checks judge as the run did."""

import ast
import functools
import importlib.util
import io
import sys
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path

import autoresearch

OURS, COPY = autoresearch.__name__, "copied_judge"
_DATA = "native"
"""A package's folder of this name goes with it."""


@functools.cache
def redirected(source: str) -> str:
    """With each mention of our package, but in strings and comments, made one of the copy."""
    lines = io.StringIO(source).readlines()
    for token in reversed(list(tokenize.generate_tokens(iter(lines).__next__))):
        if (token.type, token.string) == (tokenize.NAME, OURS):
            row, (start, end) = token.start[0] - 1, (token.start[1], token.end[1])
            lines[row] = lines[row][:start] + COPY + lines[row][end:]
    return "".join(lines)


@functools.cache
def imported(source: str, package: str = "") -> frozenset[str]:
    """The full names of what may be modules, in all imports that can run."""
    found: set[str] = set()
    waiting: list[ast.AST] = [ast.parse(source)]
    while waiting:
        match node := waiting.pop():
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                continue
            case ast.Import(names=names):
                found |= {alias.name for alias in names}
            case ast.ImportFrom(module=module, level=level, names=names) if package or not level:
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                found |= {base, *(f"{base}.{alias.name}" for alias in names)}
        waiting += ast.iter_child_nodes(node)
    return frozenset(found)


def foreign(sources: Iterable[str]) -> set[str]:
    """The top-level modules that `sources` import, but for the standard library's."""
    tops = {name.partition(".")[0] for source in sources for name in imported(source)}
    return tops - sys.stdlib_module_names


def copies(sources: Iterable[str], also: str, left_out: Sequence[str]) -> dict[str, str]:
    """By path, all that `sources` import of our package and of the package `also`."""
    files = {f"{COPY}/__init__.py": f'"""Parts of {OURS} {autoresearch.__version__}."""\n'}
    waiting, seen = [name for source in sources for name in imported(source)], {OURS}
    while waiting:
        name = waiting.pop()
        top, *rest = name.split(".")
        if name in seen or top not in (OURS, also) or name.startswith(tuple(left_out)):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)
        if not (path := _file(top, rest)):
            continue
        source, is_package = path.read_text(encoding="utf-8"), path.stem == "__init__"
        waiting += imported(source, name if is_package else parent)
        place = "/".join([COPY if top == OURS else top, *rest])
        files[place + ("/__init__.py" if is_package else ".py")] = redirected(source)
        for data in (path.parent / _DATA).rglob("*.*") if is_package else ():
            inside = data.relative_to(path.parent).as_posix()
            files[f"{place}/{inside}"] = data.read_text(encoding="utf-8")
    return files


def _file(top: str, rest: list[str]) -> Path | None:
    """Found without importing it, since it may need a framework."""
    for root in sys.modules[top].__path__:
        for path in (Path(root, *rest, "__init__.py"), Path(f"{Path(root, *rest)}.py")):
            # A Mac's disk would also take the class `Emulator` for `emulator.py`.
            if path.is_file() and path.name in (each.name for each in path.parent.iterdir()):
                return path
    return None
