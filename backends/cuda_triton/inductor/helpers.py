"""Copies in the functions that Inductor's kernels import from it, from the installed torch."""

import ast
import inspect

from torch._inductor.runtime import triton_helpers

from . import Untranslatable

# The helpers take this one from Triton, where it is private.
_LOG2 = """
@triton.constexpr_function
def _log2(power):
    return power.bit_length() - 1
"""


class Helpers(ast.NodeTransformer):
    """Visiting a function frees it of Inductor's names, and gathers what it needs in `used`."""

    def __init__(self) -> None:
        module = ast.parse(inspect.getsource(triton_helpers) + _LOG2)
        self._all = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
        self._inside = False
        self.used: dict[str, ast.FunctionDef] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        match node.value:
            case ast.Name(id="triton_helpers"):
                return self._need(node.attr)
            case ast.Name(id="tl_math" | "math"):
                node.value = ast.Attribute(ast.Name("tl"), "math")
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._need(node.id) if self._inside and node.id in self._all else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        match node:  # The compiler takes `not` of a mask as `~`, and the interpreter does not.
            case ast.BinOp(op=ast.BitAnd(), right=ast.UnaryOp(op=ast.Not()) as negation):
                negation.op = ast.Invert()
        return self.generic_visit(node)

    def _need(self, name: str) -> ast.Name:
        plain = f"inductor_{name.lstrip('_')}"
        if plain not in self.used:
            function = self._all.get(name)
            if not function or "triton." not in "".join(map(ast.unparse, function.decorator_list)):
                raise Untranslatable(f"Inductor's helper `{name}` is not plain Triton")
            function.name, self.used[plain] = plain, function
            outer, self._inside = self._inside, True
            self.visit(function)
            self._inside = outer
        return ast.Name(plain)
