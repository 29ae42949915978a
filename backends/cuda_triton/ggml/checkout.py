"""The hook in a user's llama.cpp or ggml: a file of ours, and up to three lines in one of theirs.

Their file includes ours, which lies where their build's wildcards do not look. So the build need
not be configured again, after the export or after its undoing.
"""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path

from autoresearch.errors import UsageError

_LAYOUTS = ("ggml/src/ggml-cuda", "src/ggml-cuda")
_HOOKED, _HEADER, _OURS = "ggml-cuda.cu", "common.cuh", "autoresearch/kernels.cu"
_MARK = b"// added by autoresearch"
_SEAL = b"// Written by autoresearch, which will not replace it once edited. sha256 %s\n"
_NAMES_USED = ("ggml_cuda_pool_alloc", "ggml_cuda_info", "ggml_cuda_get_device", "nsm")


def _function(name: str, returns: str, *parameters: str) -> re.Pattern[bytes]:
    """The opening of a definition, however it is spaced. Groups take the parameters' names."""
    listed = r"\s*,\s*".join(
        r"\s*".join(map(re.escape, p.split())) + r"\s*(\w+)" for p in parameters
    )
    return re.compile(
        rf"^static\s+{returns}\s+{name}\s*\(\s*{listed}\s*\)\s*\{{.*\n".encode(), re.M
    )


_TENSOR = "const ggml_tensor *"
_FUSION = "ggml_cuda_should_fuse_mul_mat_vec_q"
_PRODUCT = ("ggml_backend_cuda_context &", _TENSOR, _TENSOR, "ggml_tensor *")
# For each place: how it is found, and the line that goes after it.
_HOOKS = {
    f"the #include of {_HEADER}": (
        re.compile(rb'^#include\s*"(?:ggml-cuda/)?common\.cuh".*\n', re.M),
        f'#include "{_OURS}"'.encode(),
    ),
    "ggml_cuda_mul_mat": (
        _function("ggml_cuda_mul_mat", "void", *_PRODUCT),
        rb"    if (autoresearch::multiply(\1, \2, \3, \4)) { return; }",
    ),
    _FUSION: (
        _function(_FUSION, "bool", _TENSOR),
        rb"    if (autoresearch::prefers_unfused(\1)) { return false; }",
    ),
}


class Checkout:
    """Raises `UsageError` unless it is either without the hook, or as an export left it."""

    def __init__(self, root: Path) -> None:
        folders = [root / layout for layout in _LAYOUTS if os.path.isfile(root / layout / _HOOKED)]
        if not folders:
            places = " or ".join(f"{layout}/{_HOOKED}" for layout in _LAYOUTS)
            raise _refusal(f"{root} is not a checkout of llama.cpp or ggml: it has no {places}")
        self.hooked, self.kernels = folders[0] / _HOOKED, folders[0] / _OURS
        self._present = _read(self.hooked)
        lines = self._present.splitlines(keepends=True)
        self._original = b"".join(line for line in lines if not line.rstrip().endswith(_MARK))
        self._earlier = _read(self.kernels) if os.path.lexists(self.kernels) else None
        self.applied = self._present != self._original
        self._require_whole()

    def require_understood(self) -> None:
        self._with_hook()
        header = _read(self.hooked.with_name(_HEADER)).decode(errors="replace")
        for name in _NAMES_USED:
            if not re.search(rf"\b{name}\b", header):
                raise _unknown_version(self.hooked.with_name(_HEADER), f"it has no {name}")

    def apply(self, source: str) -> None:
        body = source.encode()
        self._change(_seal(body) + body, self._with_hook())

    def undo(self) -> None:
        self._change(None, self._original)

    def _with_hook(self) -> bytes:
        text = self._original
        for name, (pattern, line) in _HOOKS.items():
            found = list(pattern.finditer(text))
            if name == _FUSION and b"should_fuse_mul_mat" not in text:
                continue  # It is from before ggml fused products.
            if len(found) != 1:
                raise _unknown_version(self.hooked, f"{name} is not as expected")
            end, newline = found[0].end(), b"\r\n" if found[0][0].endswith(b"\r\n") else b"\n"
            text = text[:end] + found[0].expand(line) + b" " + _MARK + newline + text[end:]
        return text

    def _require_whole(self) -> None:
        lines = f"the lines of {self.hooked} that name autoresearch"
        if self._earlier is not None:
            # git may have changed its line endings.
            first, _, body = self._earlier.replace(b"\r\n", b"\n").partition(b"\n")
            if first + b"\n" != _seal(body):
                mend = f"move it away, and delete {lines}" if self.applied else "move it away"
                raise _refusal(f"{self.kernels} is not as an export wrote it: {mend}")
        if b"autoresearch" in self._original or (self.applied and not self._hook_is_whole()):
            also = f", and {self.kernels}" if self._earlier is not None else ""
            raise _refusal(f"the hook is half-changed: delete {lines}{also}")
        if self.applied and self._earlier is None:
            raise _refusal(f"the hook is half-changed, as {self.kernels} is gone: delete {lines}")
        if not self.applied and self._earlier is not None:
            raise _refusal(
                f"the hook is half-changed, as {self.hooked} has lost it: delete {self.kernels}"
            )

    def _hook_is_whole(self) -> bool:
        try:
            return self._present == self._with_hook()
        except UsageError:
            return False

    def _change(self, kernels: bytes | None, hooked: bytes) -> None:
        """Both files, or neither."""
        try:
            self._set_kernels(kernels)
            try:
                if hooked != self._present:
                    _replace(self.hooked, hooked)
            except BaseException:
                self._set_kernels(self._earlier)
                raise
        except OSError as error:
            raise _refusal(f"cannot write in {self.hooked.parent} ({error.strerror})") from None
        finally:
            with contextlib.suppress(OSError):
                self.kernels.parent.rmdir()  # Only if it is empty.

    def _set_kernels(self, content: bytes | None) -> None:
        if content is None:
            self.kernels.unlink(missing_ok=True)
        else:
            self.kernels.parent.mkdir(exist_ok=True)
            _replace(self.kernels, content)


def _seal(body: bytes) -> bytes:
    return _SEAL % hashlib.sha256(body).hexdigest()[:16].encode()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _refusal(f"cannot read {path} ({error.strerror})") from None


def _replace(path: Path, content: bytes) -> None:
    """Whole or not at all, keeping the file's permissions and any link to it."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _unknown_version(path: Path, detail: str) -> UsageError:
    return _refusal(f"{path} is of a version that the export does not understand ({detail})")


def _refusal(message: str) -> UsageError:
    return UsageError(f"{message}. Nothing was changed")
