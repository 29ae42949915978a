"""One of Inductor's kernels as plain Triton, with the block sizes at which it is right."""

import ast
import math
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch._inductor.runtime import hints, triton_heuristics

from . import Untranslatable

_HEURISTICS = ("pointwise", "reduction", "persistent_reduction")
_BATCH_FIRST = "BatchMatmulGrid3D"
_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow", _BATCH_FIRST)
_FACTORS = (2, 0.5, 4, 0.25)
_WARPS = (4, 8, 2, 16, 1)
_LARGEST_TILE = 1 << 15
"""Elements. Larger tiles spill, and take long to compile."""
_MOST_PROGRAMS_Y = 65535
_LEAST_FOR_DOT = 16


@dataclass(frozen=True)
class Block:
    """A `tl.constexpr` parameter, such as `XBLOCK`."""

    name: str
    extent: int
    choices: list[int]


@dataclass(frozen=True)
class Jitted:
    function: ast.FunctionDef
    """It takes pointers, and then `blocks`."""
    companions: list[ast.FunctionDef]
    """Those that Inductor wrote for it, such as a scan's step."""
    blocks: list[Block]
    warps: list[int]
    stages: list[int]
    extents: dict[str, int]
    """Of each axis of the grid, by the name of its block."""
    most_elements: int
    """The limit on the product of `blocks`."""

    @classmethod
    def parse(cls, name: str, source: str) -> "Jitted":
        functions = [each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)]
        *companions, function = functions
        configs, meta = _heuristics(name, function.decorator_list.pop(0))
        constants = {
            ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target): value
            for line in function.body
            if isinstance(line, ast.Assign | ast.AnnAssign)
            and isinstance(value := getattr(line.value, "value", None), int)
        }
        extents = {
            f"{name.removesuffix('numel').upper()}BLOCK": constants[name]
            for name in (argument.arg for argument in function.args.args)
            if name.endswith("numel")
        }
        # The body sets each of these to its constant.
        function.args.args = [each for each in function.args.args if not each.arg.endswith("numel")]
        _drop_unread(function)
        multiplies = "tl.dot(" in source
        blocks = [
            _block(each.arg, extents[each.arg], configs, meta, multiplies=multiplies)
            for each in function.args.args
            if each.annotation
        ]
        held = math.prod(value for name, value in constants.items() if name in extents)
        own = max(math.prod(each.kwargs[block.name] for block in blocks) for each in configs)
        axes = [name for name in ("XBLOCK", "YBLOCK", "ZBLOCK") if name in extents]
        loops = any(isinstance(node, ast.For) for node in ast.walk(function))
        return cls(
            function,
            companions,
            blocks,
            list(dict.fromkeys([*(each.num_warps for each in configs), *_WARPS])),
            list(dict.fromkeys(each.num_stages if loops else 1 for each in configs)),
            {
                name: extents[name]
                for name in axes[:: -1 if meta["grid_type"] == _BATCH_FIRST else 1]
            },
            max(own, _LARGEST_TILE // held),
        )

    def grid(self, sizes: dict[str, str]) -> str:
        """The launch's grid, given an expression for each block's size."""
        axes = [
            f"triton.cdiv({extent}, {sizes[name]})" if sizes.get(name, "1") != "1" else str(extent)
            for name, extent in self.extents.items()
        ]
        if len(axes) == 2 and self.extents["YBLOCK"] > _MOST_PROGRAMS_Y:
            layers = f"triton.cdiv({axes[1]}, {_MOST_PROGRAMS_Y})"
            axes[1:] = f"triton.cdiv({axes[1]}, {layers})", layers
        return f"({', '.join(axes)},)"


def _drop_unread(function: ast.FunctionDef) -> None:
    """Inductor gives many values a second name that nothing uses."""
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}

    def is_unread(line: ast.stmt) -> bool:
        match line:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Constant())
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Name())
            ):
                return name not in read
        return False

    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef | ast.For):
            node.body = [line for line in node.body if not is_unread(line)]


def _heuristics(name: str, decorator: ast.expr) -> tuple[list[Any], dict[str, Any]]:
    """The configurations among which Inductor would choose, and its notes on the kernel."""

    def stop(size_hints: object, configs: list[Any], **keywords: Any) -> object:
        return configs, keywords["inductor_meta"]

    if ast.unparse(decorator).partition("(")[0].rpartition(".")[2] in _HEURISTICS:
        names = vars(hints) | {"triton_heuristics": triton_heuristics, "__file__": None}
        with mock.patch.object(triton_heuristics, "cached_autotune", stop):
            configs, meta = eval(ast.unparse(decorator), names)
        if meta["grid_type"] in _GRIDS:
            return configs, meta
    raise Untranslatable(f"only Inductor can launch its kernel `{name}`")


def _block(
    name: str, extent: int, configs: list[Any], meta: dict[str, Any], *, multiplies: bool
) -> Block:
    """Inductor leaves out a mask where its largest block divides the extent, so none is larger."""
    prefix = name.removesuffix("BLOCK")
    if multiplies and prefix == "Z":  # The batch, of which a product's code takes one.
        return Block(name, extent, [1])
    least = meta.get(f"min_{prefix[0].lower()}block") or (_LEAST_FOR_DOT if multiplies else 1)
    most = max(least, min(hints.TRITON_MAX_BLOCK[prefix], 1 << (extent - 1).bit_length()))
    own = [each.kwargs[name] for each in configs]
    sizes = [*own, *(int(own[0] * factor) for factor in _FACTORS)]
    return Block(name, extent, list(dict.fromkeys(max(least, min(each, most)) for each in sizes)))
