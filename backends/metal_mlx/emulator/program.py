"""Builds a kernel into a library, or finds it in the cache, and loads it."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

import msgspec

from . import dialect
from .diagnostics import refusal
from .errors import CannotEmulate
from .instrument import Site, instrument
from .lint import lint
from .mends import mended
from .source import KernelText
from .toolchain import Toolchain, ToolFailure

_MOST_MENDS = 4


@dataclass(frozen=True)
class _Manifest:
    sites: list[Site]
    threadgroup_variables: list[str]


@dataclass(frozen=True)
class Program:
    text: KernelText
    runtime: ctypes.CDLL
    library: ctypes.CDLL
    sites: list[Site]
    threadgroup_variables: list[tuple[str, int]]
    """Each one's name and size."""


@functools.cache
def _load_runtime(path: Path) -> ctypes.CDLL:
    # A kernel binds to the first runtime that was loaded, whichever cache that came from, so the
    # launch must go through that one too.
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


def _parse(toolchain: Toolchain, text: KernelText, unit: str, preamble: Path) -> tuple[str, str]:
    """The unit, mended if need be, and its syntax tree."""
    for _ in range(_MOST_MENDS):
        try:
            return unit, toolchain.syntax_tree(unit, preamble)
        except ToolFailure as failure:
            said = str(failure)
        before, unit = unit, mended(unit, said)
        if unit == before:
            break
    raise refusal(text, said)


def _build(toolchain: Toolchain, text: KernelText, unit: str, library: Path) -> None:
    preamble = toolchain.preamble(dialect.swizzles(text))
    unit, tree = _parse(toolchain, text, unit, preamble)
    lint(text, unit, tree)
    checked = instrument(toolchain.llvm_ir(unit, preamble), len(text.buffers))
    # The manifest comes first, so that whoever finds the library finds both.
    with toolchain.creating(library.with_suffix(".json")) as draft:
        manifest = _Manifest(checked.sites, checked.threadgroup_variables)
        draft.write_bytes(msgspec.json.encode(manifest))
    toolchain.kernel_library(library, checked.llvm_ir)


def load(toolchain: Toolchain, text: KernelText) -> Program:
    unit = dialect.translation_unit(text)
    path = toolchain.path(unit, ".so")
    try:
        if not path.exists():
            _build(toolchain, text, unit, path)
        runtime = _load_runtime(toolchain.runtime())
    except ToolFailure as failure:
        raise CannotEmulate(f"its compiler failed:\n{str(failure)[:2000]}") from None
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CannotEmulate(str(error).removeprefix(f"{path}: ")) from None
    manifest = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Manifest)
    names = manifest.threadgroup_variables
    sizes = (ctypes.c_uint64 * len(names)).in_dll(library, "emu_threadgroup_sizes")
    return Program(text, runtime, library, manifest.sites, list(zip(names, sizes, strict=True)))
