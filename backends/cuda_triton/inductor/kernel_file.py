"""Puts the kernel file together from Inductor's module."""

import ast
import json
import re
from pathlib import Path

import torch

from autoresearch.task import Task
from autoresearch.templates import template

from . import Untranslatable
from .generation import Generated
from .helpers import Helpers
from .host import NEEDS_A_TENSOR, Host, Launch
from .jitted import Jitted

_TEMPLATE = Path(__file__).with_name("kernel.py.j2")
_NOISE = re.compile(r"^triton_|(?<=_)(view|clone|convert_element_type|to_copy)_")
_OWN_NAMES = re.compile(
    r"torch|triton|float|buf\d+|scalar\d+|(([xyz]|r\d_)block|warps|stages)\d*|\w{3}_fused_.*"
)


def kernel_file(generated: Generated, workload: Task) -> str:
    """A kernel that serves only `workload`."""
    inputs = [operand.name for operand in workload.inputs]
    case = {**workload.sizes, "dtype": workload.dtype}
    if taken := next(filter(_OWN_NAMES.fullmatch, inputs), None):
        raise Untranslatable(f"the generated code needs the name of the input `{taken}`")
    module = ast.parse(generated.module)
    scalars = {
        text if text in inputs else f"scalar{place}": ast.unparse(ast.parse(text))
        for place, text in enumerate(generated.scalars)
    }
    call = next(n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and n.name == "call")
    host = Host(call, generated.arrays, list(scalars))
    launches = [step for step in host.steps if isinstance(step, Launch)]
    kept = ", ".join(dict.fromkeys(host.library))
    if not launches:
        raise Untranslatable(f"it writes no Triton for this, and only calls {kept}")
    if private := next((name for name in host.library if name.startswith("_")), None):
        raise Untranslatable(f"it calls {private}, which is private to PyTorch")
    if kept and not workload.permits_library:
        mend = " without task.library_calls=true" * ("library_calls" in workload.options)
        raise Untranslatable(f"it leaves {kept} to PyTorch, which a kernel may not call{mend}")
    writer = _Writer(_kernel_sources(module), launches, set(scalars))
    body = [f"{name} = {text}" for name, text in scalars.items() if name != text]
    body += [writer.launch(step) if isinstance(step, Launch) else step for step in host.steps]
    functions = [*writer.helpers.used.values(), *writer.functions.values()]
    return template(_TEMPLATE).render(
        version=torch.__version__.partition("+")[0],
        kept=kept,
        built_in={
            k: v for k, v in workload.changed_options.items() if k not in workload.judge_options
        },
        space=writer.space,
        conditions=[f"case.{name} == {json.dumps(value)}" for name, value in case.items()]
        + writer.limits,
        functions=list(map(ast.unparse, functions)),
        inputs=inputs,
        body=body,
    )


def _kernel_sources(module: ast.Module) -> dict[str, str]:
    sources = {}
    for statement in module.body:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(ast.Name(id="async_compile"), language),
                    args=[_, ast.Constant(value=str(source)), *_],
                ),
            ):
                if language != "triton":
                    raise Untranslatable("it does part of this on the host, in C++")
                sources[name] = source
    return sources


class _Writer:
    """Gathers the functions and parameters of the kernels as it writes their launches."""

    def __init__(self, sources: dict[str, str], launches: list[Launch], scalars: set[str]) -> None:
        self.helpers = Helpers()
        self.functions: dict[str, ast.FunctionDef] = {}
        self.space: dict[str, list[int]] = {}
        self.limits: list[str] = []
        self._kernels = {name: Jitted.parse(name, source) for name, source in sources.items()}
        self._scalars = scalars
        for number, (name, kernel) in enumerate(self._kernels.items()):
            self._add(kernel, number, [each for each in launches if each.kernel == name])

    def launch(self, launch: Launch) -> str:
        kernel = self._kernels[launch.kernel]
        suffix = self._suffix(list(self._kernels).index(launch.kernel))
        sizes = {
            block.name: block.name.lower() + suffix if block.choices[1:] else str(block.choices[0])
            for block in kernel.blocks
        }
        pointers = launch.arguments[: len(kernel.function.args.args) - len(sizes)]
        stages = f"stages{suffix}" if kernel.stages[1:] else kernel.stages[0]
        return (
            f"{kernel.function.name}[{kernel.grid(sizes)}](\n"
            f"    {', '.join([*map(ast.unparse, pointers), *sizes.values()])},"
            f" num_warps=warps{suffix}, num_stages={stages}\n)"
        )

    def _suffix(self, number: int) -> str:
        return str(number) if len(self._kernels) > 1 else ""

    def _add(self, kernel: Jitted, number: int, launches: list[Launch]) -> None:
        function, suffix = kernel.function, self._suffix(number)
        function.name = _NOISE.sub("", re.sub("_+", "_", function.name))
        names = {
            each.name: f"step{place}_of_{number}" for place, each in enumerate(kernel.companions)
        }
        for place, parameter in enumerate(function.args.args[: -len(kernel.blocks) or None]):
            given = {ast.unparse(each.arguments[place]) for each in launches}
            if given & self._scalars:
                _take_by_value(function, parameter.arg, alone=given <= self._scalars)
            if len(given) == 1 and (name := given.pop()).isidentifier():
                name += "_value" if name in self._scalars else "_ptr"
                if name not in names.values() and not name.startswith(("in_", "out_")):
                    names[parameter.arg] = name
        for each in (*kernel.companions, function):
            _rename(each, names)
            self.functions[each.name] = self.helpers.visit(each)
        tuned = [block for block in kernel.blocks if block.choices[1:]]
        self.space |= {block.name.lower() + suffix: block.choices for block in tuned}
        self.space[f"warps{suffix}"] = kernel.warps
        if kernel.stages[1:]:
            self.space[f"stages{suffix}"] = kernel.stages
        largest, fixed = 1, 1
        for block in kernel.blocks:
            largest *= max(block.choices)
            fixed *= 1 if block in tuned else block.choices[0]
        if largest > kernel.most_elements:
            tile = " * ".join(f'params["{block.name.lower()}{suffix}"]' for block in tuned)
            self.limits.append(f"{tile} <= {kernel.most_elements // fixed}")


def _rename(function: ast.FunctionDef, names: dict[str, str]) -> None:
    for node in ast.walk(function):
        for field in ("id", "arg", "name"):
            if not isinstance(node, ast.keyword) and getattr(node, field, None) in names:
                setattr(node, field, names[getattr(node, field)])


def _take_by_value(function: ast.FunctionDef, parameter: str, *, alone: bool) -> None:
    """A float was traced as a tensor of one element. Each load of that becomes the float."""
    loads = [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
        and ast.unparse(node).startswith(f"tl.load({parameter} + 0)")
        and ast.unparse(node.func) == "tl.load"
    ]
    uses = [node for node in ast.walk(function) if getattr(node, "id", None) == parameter]
    if not alone or len(uses) != len(loads):
        raise Untranslatable(NEEDS_A_TENSOR)
    for load in loads:
        load.func = ast.Attribute(ast.Name("tl"), "full")
        load.args = [ast.List([]), ast.Name(parameter), ast.Attribute(ast.Name("tl"), "float32")]
