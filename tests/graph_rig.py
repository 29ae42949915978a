"""Compiling with every site served, by kernels that are the tasks' own baselines."""

import copy
import warnings

import torch

from autoresearch.backends.cuda_triton.model.operations import framework
from autoresearch.backends.cuda_triton.model.rewriting import Rewriter
from autoresearch.backends.cuda_triton.model.sites import NotUnderstood, find_sites
from autoresearch.model.kit import Kit

PHASE = "phase"


class StandIn:
    """A piece that needs no card, and insists on what a real one does."""

    def __init__(self, workload, serves=lambda workload: True):
        self.workload, self.label, self.serves, self.calls = workload, workload.label, serves, 0
        self.kernel = self
        self.hash = "stand-in"

    def run(self, *inputs):
        assert all(each.is_contiguous() for each in inputs if torch.is_tensor(each))
        self.calls += 1
        return framework(self.workload)(*inputs)


def kit_of(workloads, **keywords):
    return Kit({PHASE: workloads}, {each: StandIn(each, **keywords) for each in workloads})


class Everything:
    """A backend that rewrites all that it finds."""

    def __init__(self, keep=lambda workload: True, inductor=False, **keywords):
        self.sites, self.graphs, self.kit = [], [], None
        self._keep, self._inductor, self._keywords = keep, inductor, keywords

    def __call__(self, module, inputs):
        with warnings.catch_warnings(action="error", category=NotUnderstood):
            self.sites += find_sites(module)
        self.kit = kit_of(list(filter(self._keep, self.workloads)), **self._keywords)
        self.graphs.append(module.graph)
        return Rewriter(self.kit, PHASE, inductor=self._inductor)(module, inputs)

    @property
    def workloads(self):
        return [site.workload for site in self.sites]

    @property
    def found(self):
        """Each site as its task and changed options, such as `fused_linear rms silu gate`."""
        return [
            " ".join([each.name, *(k if v is True else str(v) for k, v in options.items())])
            for each in self.workloads
            for options in [each.changed_options]
        ]

    @property
    def served(self):
        """Without those that are left to Inductor."""
        return [each for each, site in zip(self.found, self.sites, strict=True) if not site.left]

    @property
    def calls(self):
        return sum(piece.calls for piece in self.kit.pieces.values())


@torch.no_grad()
def rewritten(function, *inputs, tolerance=1e-4, **keywords):
    """The backend, once results and inputs have come out as they do without it."""
    torch._dynamo.reset()
    backend, theirs = Everything(**keywords), copy.deepcopy(inputs)
    wanted = function(*theirs)
    found = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    torch.testing.assert_close((found, inputs), (wanted, theirs), atol=tolerance, rtol=tolerance)
    return backend
