"""Whether two kernel files are the same program, and how alike they are if not."""

import ast
import re

from autoresearch.kernel import Kernel

_C_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_PHRASE_WORDS = 4


def fingerprint(kernel: Kernel) -> str:
    return Kernel.hash_of(_essence(kernel.source))


def phrases(source: str) -> frozenset[int]:
    """For `similarity`. Numbers are left out: other constants do not make another design."""
    words = re.findall(r"[A-Za-z_]\w*|[^\w\s]", _essence(source).replace("\\n", " "))
    return frozenset(hash(tuple(words[at : at + _PHRASE_WORDS])) for at in range(len(words)))


def similarity(first: frozenset[int], second: frozenset[int]) -> float:
    shared = len(first & second)
    return shared / max(1, len(first) + len(second) - shared)


def _essence(source: str) -> str:
    """Without comments, docstrings and layout, in Python and in the C or Metal that it holds."""
    try:
        return ast.unparse(_stripped(ast.parse(source))).encode(errors="replace").decode()
    except (SyntaxError, RecursionError, ValueError, MemoryError):
        return source


def _stripped(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "\n" in node.value:
            lines = (" ".join(line.split()) for line in _C_COMMENT.sub(" ", node.value).split("\n"))
            node.value = "\n".join(filter(None, lines))
    return tree
