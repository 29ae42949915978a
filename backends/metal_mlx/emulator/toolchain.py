"""Clang and the linker, both from Zig's wheel, and the cache of what they build."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import dialect
from .errors import CannotEmulate
from .install import missing

NATIVE = Path(__file__).parent / "native"

# keywords.h says why the target is NVPTX. The code that comes out is compiled for the host.
_METAL_FLAGS = (
    "-cc1 -triple nvptx64 -std=c++17 -nostdsysteminc -nobuiltininc -fno-rtti -fdeclspec "
    "-fgnuc-version=4.2.1 -fno-threadsafe-statics -fvisibility=hidden -fwrapv -fno-finite-loops "
    "-ffloat16-excess-precision=none "
    "-fbfloat16-excess-precision=none -ffp-contract=off -fno-strict-float-cast-overflow "
    "-ftrivial-auto-var-init=pattern -fno-validate-pch "
    "-fno-caret-diagnostics -fno-spell-checking -fno-elide-type "
    "-fdiagnostics-print-source-range-info -Wno-everything "
    "-Werror=vla-cxx-extension -Werror=c++11-narrowing -Werror=return-mismatch"
).split()
_RUNTIME_FLAGS = (
    "-std=c++20 -O2 -nostdinc -fno-exceptions -fno-rtti -fno-strict-aliasing -fvisibility=hidden "
    "-mno-red-zone -ffp-contract=off"
).split()


class ToolFailure(Exception):
    """Its message is what the tool printed."""


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("mlx", "ziglang")}


def _folder_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    assert spec is not None
    assert spec.origin
    return Path(spec.origin).parent


@functools.cache
def _fingerprint() -> bytes:
    """Changes with anything that would change what is built."""
    files = sorted([*Path(__file__).parent.glob("*.py"), *NATIVE.rglob("*.[hc]*")])
    return hashlib.sha256(
        b"".join([repr(versions()).encode(), *map(Path.read_bytes, files)])
    ).digest()


class Toolchain:
    def __init__(self, cache: Path, machine: str = platform.machine()) -> None:
        if reason := missing():
            raise CannotEmulate(reason)
        self._cache = cache.absolute()
        self._machine = machine
        self._zig = _folder_of("ziglang") / "zig"

    def path(self, content: str, suffix: str) -> Path:
        """Where what is built from `content` is kept."""
        digest = hashlib.sha256(_fingerprint() + f"{self._machine}\n{content}".encode())
        return self._cache / f"{digest.hexdigest()[:32]}{suffix}"

    @contextmanager
    def creating(self, path: Path) -> Iterator[Path]:
        """A file to write, in a scratch folder. It becomes `path` whole or not at all."""
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            os.replace(draft, path)

    def runtime(self) -> Path:
        path = self.path("runtime", ".so")
        if not path.exists():
            self._library(path, [*_RUNTIME_FLAGS, NATIVE / "runtime/runtime.cpp"])
        return path

    def preamble(self, swizzles: frozenset[str]) -> Path:
        """A precompiled header. Its declarations stay out of the syntax tree that lint reads."""
        path = self.path(" ".join(sorted(swizzles)), ".pch")
        if not path.exists():
            text = dialect.preamble(_folder_of("mlx.core") / "include", swizzles)
            options = ["-emit-pch", "-fpch-instantiate-templates", "-fmodules-embed-all-files"]
            with self.creating(path) as draft:
                self._run(
                    ["clang", *_METAL_FLAGS, *options, "-I", NATIVE, "-o", draft, "-xc++", "-"],
                    text,
                )
        return path

    def syntax_tree(self, unit: str, preamble: Path) -> str:
        return self._front_end(unit, preamble, "-ast-dump=json")

    def llvm_ir(self, unit: str, preamble: Path) -> str:
        return self._front_end(unit, preamble, "-emit-llvm", "-debug-info-kind=line-tables-only")

    def kernel_library(self, path: Path, llvm_ir: str) -> None:
        self._library(path, ["-O1", "-Wno-override-module", "-xir", "-"], llvm_ir)

    def _front_end(self, unit: str, preamble: Path, *action: str) -> str:
        options: list[str | Path] = ["-include-pch", preamble, *action, "-o", "-", "-xc++", "-"]
        return self._run(["clang", *_METAL_FLAGS, *options], unit)

    def _library(self, path: Path, options: list[str | Path], text: str = "") -> None:
        # What is left undefined, the C library of the process that loads it supplies.
        target = f"--target={self._machine}-linux-gnu"
        with self.creating(path) as draft:
            object_file = draft.with_suffix(".o")
            self._run(
                [
                    "clang",
                    target,
                    "-fno-crash-diagnostics",
                    "-fPIC",
                    "-c",
                    "-o",
                    object_file,
                    *options,
                ],
                text,
            )
            self._run(["ld.lld", "-shared", "--threads=1", "-o", draft, object_file])

    def _run(self, arguments: list[str | Path], text: str = "") -> str:
        done = subprocess.run(
            [self._zig, *arguments], input=text.encode(), capture_output=True, check=False
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace")
            raise ToolFailure(said or f"{arguments[0]} ended with status {done.returncode}")
        return done.stdout.decode(errors="replace")
