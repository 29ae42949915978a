"""The backend's `Starter`: from a workload's eager baseline to a kernel file."""

import contextlib

import torch

from autoresearch.backend import Device, Run, blank_inputs
from autoresearch.errors import Rejection
from autoresearch.task import Operand, Scalar, Task
from autoresearch.trial import Status

from . import Untranslatable
from .generation import Generator
from .kernel_file import kernel_file
from .tracing import Example


class InductorStarter:
    def __init__(self, device: Device) -> None:
        self._generator = Generator(device)

    def first_kernel(self, run: Run, workload: Task) -> str:
        names = [operand.name for operand in workload.inputs]
        blanks = dict(zip(names, blank_inputs(workload, _without_data), strict=True))
        varied = [each.name for each in workload.inputs if isinstance(each, Operand | Scalar)]

        def with_constants(*given: Example) -> object:
            return run(*(blanks | dict(zip(varied, given, strict=True))).values())

        def written(*, library: bool) -> str:
            examples = {name: blanks[name] for name in varied}
            generated = self._generator.generate(with_constants, examples, library=library)
            return kernel_file(generated, workload)

        if workload.permits_library:
            with contextlib.suppress(Untranslatable):  # A bare product leaves nothing to tune.
                return written(library=True)
        try:
            return written(library=False)
        except Untranslatable as error:
            raise Rejection(Status.NOT_RUN, str(error)) from None


def _without_data(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
