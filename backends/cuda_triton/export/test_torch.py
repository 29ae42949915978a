"""The functions as PyTorch operations: compiled, captured, differentiated, and on other layouts."""

from typing import Any

import pytest
import torch

from autoresearch.packages.checks.subject import Subject


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def test_it_compiles_whole_and_still_runs_the_kernel(subject: Subject) -> None:
    dealt = subject.deal(subject.main_case)
    torch.compiler.reset()
    # Inductor would take the interpreter for a card.
    backend = "inductor" if subject.export.on_device else "aot_eager"
    compiled = torch.compile(subject.function, fullgraph=True, backend=backend)
    module = getattr(subject.export.package, f"_{subject.operation.name}")
    choose, chosen = module.kernel_for, []

    def watched(*inputs: Any) -> Any:
        chosen.append(choose(*inputs))
        return chosen[-1]

    expected = subject.uses_kernel(dealt)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "kernel_for", watched)
        assert not subject.complaint(compiled, dealt)
    assert [kernel is not None for kernel in chosen] == [expected]


def test_a_cuda_graph_replays_it_on_new_values(subject: Subject) -> None:
    if not subject.export.on_device:
        pytest.skip("needs a card")
    dealt = subject.deal(subject.workload)
    held, graph = subject.deal(subject.workload), torch.cuda.CUDAGraph()
    assert held.scalars == dealt.scalars
    subject.function(*held.inputs)
    with torch.cuda.graph(graph):
        outputs = subject.function(*held.inputs)

    def replayed(*inputs: Any) -> object:
        pairs = [p for p in zip(held.inputs, inputs, strict=True) if isinstance(p[1], torch.Tensor)]
        for own, given in pairs:
            own.copy_(given)  # type: ignore[union-attr]
        graph.replay()
        for own, given in pairs:
            given.copy_(own)
        return outputs

    assert not subject.complaint(replayed, dealt)


def test_strided_inputs(subject: Subject) -> None:
    def strided(*inputs: Any) -> object:
        spread = [
            torch.stack([x, x], -1)[..., 0] if _is_float(x) and x.dim() else x for x in inputs
        ]
        result = subject.function(*spread)
        for given, own in zip(inputs, spread, strict=True):
            if given is not own:
                given.copy_(own)
        return result

    dealt = subject.deal(subject.small_case)
    complaint = subject.complaint(strided, dealt)
    assert not complaint, complaint


def test_gradients_are_the_frameworks(subject: Subject) -> None:
    dealt = subject.deal(subject.small_case)
    found = []
    for run in (subject.function, subject.framework(dealt.workload)):
        leaves = [x.requires_grad_() for x in subject.copy(dealt).arrays if _is_float(x)]
        each = iter(leaves)  # A leaf may not be changed in place.
        inputs = [next(each).clone() if _is_float(x) else x for x in subject.copy(dealt).inputs]
        outputs = [y for y in _listed(run(*inputs)) if y.requires_grad]
        torch.manual_seed(0)
        weights = [torch.randn_like(y, memory_format=torch.contiguous_format) for y in outputs]
        found.append(outputs and torch.autograd.grad(outputs, leaves, weights, allow_unused=True))
    assert len(found[0]) == len(found[1])
    for ours, theirs in zip(*found, strict=True):
        # Some of the library's backward passes add in no fixed order.
        slack = 0.0 if theirs is None else 0.02 * float(theirs.nan_to_num().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
