"""The `call` of Inductor's module as the body of a `run`. What is not known here is refused."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import Untranslatable

_CHECKS = (
    "assert_size_stride",
    "assert_alignment",
    "args.clear",
    "get_raw_stream",
    "torch.cuda.set_device",
)
_FILLS = ("zero_", "fill_")
NEEDS_A_TENSOR = "it reads a float input in a way that needs a tensor"


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: list[ast.expr]


class Host(ast.NodeTransformer):
    def __init__(self, call: ast.FunctionDef, arrays: list[str], scalars: list[str]) -> None:
        """Together, `arrays` and `scalars` have a name for each of the call's inputs."""
        unpacking, *body = call.body
        assert isinstance(unpacking, ast.Assign)
        given = [each.id for each in ast.walk(unpacking.targets[0]) if isinstance(each, ast.Name)]
        self._names = dict(zip(given, [*arrays, *scalars], strict=True))
        self._scalars = scalars
        self._device = f"{arrays[0]}.device"
        self.library: list[str] = []
        """The operations that Inductor leaves to PyTorch."""
        self.steps = list(self._steps(body))

    def _steps(self, body: list[ast.stmt]) -> Iterator[Launch | str]:
        for statement in body:
            match statement:
                case ast.With(body=inner):
                    yield from self._steps(inner)
                case ast.Delete():
                    pass
                case (
                    ast.Expr(value=ast.Call(func=called)) | ast.Assign(value=ast.Call(func=called))
                ) if ast.unparse(called) in _CHECKS:
                    pass
                case ast.Assign(value=ast.Call(func=ast.Name(id="copy_if_misaligned"))):
                    pass  # Triton looks at the alignment itself.
                case ast.Expr(
                    value=ast.Call(func=ast.Attribute(ast.Name(id=kernel), "run"), args=arguments)
                ):
                    yield Launch(kernel, list(map(self.visit, arguments)))
                case ast.Return(value=ast.Tuple(elts=[only])):
                    yield f"return {ast.unparse(self.visit(only))}"
                case ast.Assign() | ast.Expr() | ast.Return():
                    yield ast.unparse(self.visit(statement))
                case _:
                    raise _unknown(statement)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in ("inf", "nan"):
            return _expression(f"float({node.id!r})")
        if node.id.startswith("_"):
            raise Untranslatable("the function holds a tensor that is not among its inputs")
        return ast.Name(self._names.get(node.id, node.id))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = ast.unparse(node.func)
        if called == "device":
            return _expression(self._device)
        self.generic_visit(node)
        if any(getattr(each, "id", None) in self._scalars for each in ast.walk(node)):
            raise Untranslatable(NEEDS_A_TENSOR)
        arguments = list(map(ast.unparse, node.args))
        if called in ("empty_strided_cuda", "empty_strided_cpu"):
            shape, strides, dtype = arguments
            return _expression(_allocation(shape, strides, dtype, self._device))
        if called == "reinterpret_tensor":
            array, shape, strides, offset = arguments
            start = f", {array}.storage_offset() + {offset}" if offset != "0" else ""
            return _expression(f"{array}.as_strided({shape}, {strides}{start})")
        owner, _, name = called.removeprefix("torch.ops.").partition(".")
        if owner == "extern_kernels" and hasattr(torch, name):
            node.func = _expression(f"torch.{name}")
        elif owner == "aten":
            node.func = _expression(f"torch.ops.aten.{name}")
            operation: Any = functools.reduce(getattr, name.split("."), torch.ops.aten)
            if getattr(operation, "is_view", False) or name == "view.dtype":
                return node
        elif name in _FILLS:
            return node
        elif name != "copy_":
            raise _unknown(node)
        self.library.append(name.partition(".")[0])
        return node


def _allocation(shape: str, strides: str, dtype: str, device: str) -> str:
    tensor = torch.empty_strided(*map(ast.literal_eval, (shape, strides)), device="meta")
    start = f"empty({shape}" if tensor.is_contiguous() else f"empty_strided({shape}, {strides}"
    return f"torch.{start}, dtype={dtype}, device={device})"


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _unknown(node: ast.AST) -> Untranslatable:
    return Untranslatable(f"only Inductor can run its line `{ast.unparse(node).splitlines()[0]}`")
