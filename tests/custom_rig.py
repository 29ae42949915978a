"""The survey and the judge's arithmetic in the test's own process, for speed. It needs torch."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.backends.cuda_triton.custom import reading
from autoresearch.custom.survey import Survey
from autoresearch.custom.tasks import eager_run, example
from autoresearch.judge import cases
from autoresearch.judge.reference import Reference
from autoresearch.judge.values import DISTRIBUTIONS, SecretValues
from autoresearch.task import Scalar

from .custom_cases import IMPORTS


@dataclass(frozen=True)
class _WithoutCard(CudaTriton):
    def _has_card(self):
        return False


BACKEND = _WithoutCard()
_HOST = SimpleNamespace(timed=False)


@contextlib.contextmanager
def undone():
    """What a survey does to the process that it is meant to have to itself."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    reading._stay_on_host()
    with torch.compiler.set_stance("default"), torch.random.fork_rng([]):
        yield
    torch.set_num_threads(threads)
    torch.set_default_device(None)
    while reading._hosted:
        reading._hosted.pop().__exit__(None, None, None)


def define(source, dtype=None):
    """The `Definition`, or what is wrong with the file."""
    with contextlib.chdir(os.getcwd()):
        return Survey(BACKEND).define(str(Path("op.py").absolute()), source, dtype, "float16", None)


def workload_of(source, dtype=None):
    definition = define(source, dtype)
    assert not isinstance(definition, str), definition
    return example(definition, BACKEND)


def eager(workload):
    return eager_run(workload.own_baselines[0])


def fused(workload, old="", new=""):
    """As a kernel computes: in float32, rounded once."""
    source = workload.own_baselines[0]
    assert not old or source.count(old) == 1
    run = eager_run(IMPORTS + source.replace(old, new))

    def kernel(*inputs):
        wide = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
        pairs = zip(_listed(run(*wide)), workload.outputs, strict=True)
        return tuple(y.to(getattr(torch, workload.dtype_of(o))) for y, o in pairs)

    return kernel


def complaint(workload, kernel):
    """The first, in the full check without a card."""
    arrays, library = BACKEND.arrays(), eager(workload)
    sizes = cases.affordable(workload, cases.wishes(workload, _HOST), _HOST)
    longest = max(sizes[2:], key=lambda case: case.longest_sum, default=None)
    for at, case in enumerate(sizes):
        some = (
            DISTRIBUTIONS
            if at < 2 or case is longest
            else (DISTRIBUTIONS[0], DISTRIBUTIONS[1 + at % 4])
        )
        for distribution in some:
            given = case.generate(SecretValues(arrays, case.dtype, distribution))
            named = zip(case.inputs, given, strict=True)
            scalars = {one.name: x for one, x in named if isinstance(one, Scalar)}
            found = Reference(arrays.xp, 1 << 34, case, scalars).complaint(
                list(filter(torch.is_tensor, given)),
                _listed(kernel(*given)),
                lambda given=given: _listed(library(*given)),
            )
            if found:
                return f"{case.label}, {distribution}: {found}"
    return None


def _listed(result):
    return list(result) if isinstance(result, tuple) else [result]
