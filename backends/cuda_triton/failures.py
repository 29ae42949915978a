"""Which trial status each of torch's, Triton's and NVRTC's errors is."""

import traceback

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from autoresearch.trial import Status

from .helper import CudaCompileError
from .inline import InlineCompileError, InlineRefusedError

_NEEDS_CARD = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "No CUDA GPUs",
    "No HIP GPUs",
    "CUDA support",
)


def classify(error: BaseException) -> Status:
    if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return Status.OUT_OF_MEMORY
    if isinstance(error, OutOfResources):
        return Status.UNFIT
    if isinstance(error, InlineRefusedError):
        return Status.REFUSED
    if isinstance(error, CudaCompileError | InlineCompileError):
        return Status.UNFIT if "too much shared data" in str(error) else Status.COMPILE_ERROR
    if isinstance(error, CompilationError | PTXASError) or "PassManager::run" in str(error):
        return Status.COMPILE_ERROR
    if isinstance(error, InterpreterError) and "NotImplementedError" in str(error):
        return Status.NOT_RUN
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if isinstance(error, AssertionError) and ".device" in line and "cuda" in line:
        return Status.NOT_RUN  # Host tensors can claim `is_cuda`, but not another `device`.
    if any(phrase in str(error) for phrase in _NEEDS_CARD):
        return Status.NOT_RUN
    return Status.RUNTIME_ERROR
