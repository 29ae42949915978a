"""Turns Metal into C++ that native/metal can compile. No change moves text to another line."""

import re
from pathlib import Path

from .errors import CannotEmulate
from .source import KernelText

_COMMENT_OR_STRING = re.compile(r'//(?:\\\n|[^\n])*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<(metal_\w+|simd/\w+\.h|Metal[^>]*)>", re.M)
_MLX_INCLUDE = re.compile(r'^#include "(mlx/[^"]+)"', re.MULTILINE)
_ABSENT_HEADERS = re.compile(r"Metal|metal_(tensor|cooperative_tensor|raytracing|mesh)")
_FLOAT_LITERAL = re.compile(
    r"""(?<![\w.])
    ( (?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)? | \d+e[-+]?\d+ | 0x[\da-f.]+p[-+]?\d+ )
    (bf|h|) (?![\w.])""",
    re.VERBOSE | re.IGNORECASE,
)
_ARRAY_PARAMETER = re.compile(
    r"([(,]\s*(?:const\s+)?(?:constant|device|threadgroup)\s[\w\s:<>]*?[\w>])"
    r"(\s+\w+)\s*\[[^\[\]\n]*\]((?:\[[^\[\]\n]*\])*)(?=\s*[,)])"
)
# `threadgroup`, a type, a name, and then what follows a variable's name but not a function's.
_THREADGROUP_VARIABLE = re.compile(
    r"\bthreadgroup(?=(?:\s+[\w:]+(?:\s*<[^;{}]*?>(?:::\w+)*|\([^;{}]*?\))?)+?"
    r"(?:\s+\w+|\s*\*\s*threadgroup\s+\w+)\s*(?:[\[;,=]|__attribute__))"
)
_THREADGROUP_ALIAS = re.compile(r"\b(typedef|using|static)\b")
METHOD_SPACE = re.compile(r"(\)\s*(?:const\s+)?)(device|threadgroup|constant)(?=\s*[{:;])")
_METHOD_RANKS = {"device": 1, "threadgroup": 2, "constant": 3}
_INSTANTIATION_ATTRIBUTES = re.compile(r"\btemplate((?:[\s\\]*\[\[.*?\]\])+)", re.DOTALL)
_SWIZZLE = re.compile(r"(?:\.|->)\s*([xyzw]{2,4}|[rgba]{1,4})\b")
_USUAL_SWIZZLES = frozenset("r g b a xy yx zw wz xz yw yz xyz yzw xyzw wzyx rgb".split())


def _blanked(text: str) -> str:
    return re.sub(r"(\\?\n)|.", lambda m: m[1] or " ", text)


def _without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda m: m[1] or _blanked(m[0]), text)


def _include(match: re.Match[str]) -> str:
    if _ABSENT_HEADERS.match(match[1]):
        raise CannotEmulate(f"it does not have <{match[1]}>")
    return ""


def _literal(match: re.Match[str]) -> str:
    # Metal has no double, so a literal with no suffix is a float.
    type_ = {"": "", "h": "half", "bf": "bfloat"}[match[2].lower()]
    return f"({type_}({match[1]}f))" if type_ else f"{match[1]}f"


def _threadgroup_variable(match: re.Match[str]) -> str:
    before = match.string[: match.start()]
    statement = before[max(map(before.rfind, ";{}")) + 1 :]
    in_parameters = statement.count("(") > statement.count(")")
    in_template = statement.rstrip().endswith(("<", ","))
    if in_parameters or in_template or _THREADGROUP_ALIAS.search(statement):
        return match[0]
    return "static threadgroup"


def _method_space(match: re.Match[str]) -> str:
    # C++ cannot overload on the object's address space. Clang prefers the overload with the most
    # of these attributes, so one of them serves every space.
    return match[1] + '__attribute__((enable_if(true, "")))' * _METHOD_RANKS[match[2]]


def to_cpp(metal: str) -> str:
    text = _INCLUDE.sub(_include, _without_comments(metal))
    text = _INSTANTIATION_ATTRIBUTES.sub(lambda m: "template" + _blanked(m[1]), text)
    text = text.replace("[[threadgroup(", "[[threadgroup_index(")
    text = _FLOAT_LITERAL.sub(_literal, text)
    text = _ARRAY_PARAMETER.sub(lambda m: f"{m[1]} (*{m[2]}){m[3]}", text)
    text = _THREADGROUP_VARIABLE.sub(_threadgroup_variable, text)
    return METHOD_SPACE.sub(_method_space, text)


def swizzles(kernel: KernelText) -> frozenset[str]:
    """Those that vectors must have. Most kernels get the same set, and so share a preamble."""
    return _USUAL_SWIZZLES.union(_SWIZZLE.findall(_without_comments(kernel.header + kernel.source)))


def _swizzle_definition(name: str) -> str:
    indices = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in name)
    return f"EMU_SWIZZLE({name}, {indices})"


def preamble(mlx_include: Path, swizzle_names: frozenset[str]) -> str:
    """Metal's library, and then the headers that MLX puts before every custom kernel."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (mlx_include / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return _MLX_INCLUDE.sub(lambda match: expand(match[1]), text)

    return "\n".join(
        [
            f"#define EMU_SWIZZLES {' '.join(map(_swizzle_definition, sorted(swizzle_names)))}",
            '#include "metal/stdlib.h"',
            '#line 1 "mlx"',
            to_cpp(expand("mlx/backend/metal/kernels/utils.h")),
            "",
        ]
    )


def _entry(kernel: KernelText) -> str:
    arguments = []
    for index, parameter in enumerate(kernel.parameters):
        attribute = f"emu_attributes->{parameter.name}"
        if parameter.type.endswith("&"):
            arguments.append(f"*({parameter.type[:-1]}*)emu_addresses[{index}]")
        elif parameter.is_buffer:
            arguments.append(f"({parameter.type})emu_addresses[{index}]")
        elif parameter.type == "uint3":
            arguments.append(f"uint3({attribute}[0], {attribute}[1], {attribute}[2])")
        else:
            arguments.append(attribute)
    return (
        'extern "C" [[gnu::visibility("default")]] void emu_entry('
        "const ulong* emu_addresses, const emu::Attributes* emu_attributes) {\n"
        f"  {kernel.instance}({', '.join(arguments)});\n}}\n"
    )


def translation_unit(kernel: KernelText) -> str:
    """The kernel and a C function that calls it. Each part counts its own lines."""
    # MLX puts nothing between the header and the signature, so a last line of the header that is a
    # comment or a directive swallows the signature's first.
    last_line = kernel.header.rpartition("\n")[2]
    swallows = "//" in last_line or last_line.lstrip().startswith("#")
    joint = "" if swallows else '\n#line 1 "signature"\n'
    mode = "#define __FAST_MATH__ 1\n" if kernel.fast_math else ""
    return to_cpp(
        f'{mode}#line 1 "header"\n{kernel.header}{joint}{kernel.signature}'
        f'#line 1 "source"\n{kernel.source}\n}}\n#line 1 "launch"\n{_entry(kernel)}'
    )
