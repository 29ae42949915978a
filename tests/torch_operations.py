"""Run by test_packages.py: an installed export under Inductor, with its kernels interpreted."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import tuned_kernels as ops
from torch.nn.functional import rms_norm

launched = []


def on_the_host(module):
    """Its kernels take the host's tensors, and are counted."""
    choose = module.kernel_for
    module._best_accepts = lambda x, dtype: x.dtype == dtype and x.is_contiguous()
    module.kernel_for = lambda *inputs: launched.append(choose(*inputs)) or launched[-1]


def launches(call):
    launched.clear()
    return call(), sum(kernel is not None for kernel in launched)


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-2, rtol=1e-2)


def block(x, weight, norm=ops.add_rmsnorm):
    y, total = norm(x * 2, x, weight, 1e-5)
    return y + total


def plain(x, residual, weight, eps):
    return rms_norm(x + residual, weight.shape, weight, eps), x + residual


def inputs(*shape, dtype=torch.float16, **keywords):
    return (torch.randn(each, dtype=dtype, **keywords) for each in (shape, shape[-1:]))


on_the_host(ops._add_rmsnorm)
torch.manual_seed(0)
for norm in (ops.add_rmsnorm, torch.ops.tuned_kernels.add_rmsnorm):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for shape, dtype, expected in [
        ((5, 64), torch.float16, 1),
        ((7, 96), torch.float16, 1),
        ((2, 3, 64), torch.float16, 0),
        ((5, 64), torch.float32, 0),
    ]:
        x, weight = inputs(*shape, dtype=dtype)
        got, count = launches(lambda: compiled(x, weight, norm))  # noqa: B023
        close(got, block(x, weight, plain))
        assert count == expected, (shape, dtype)
    for run in (compiled, block):
        x, weight = inputs(5, 64, requires_grad=True)
        ours, theirs = run(x, weight, norm).sum(), block(x, weight, plain).sum()
        close(torch.autograd.grad(ours, [x, weight]), torch.autograd.grad(theirs, [x, weight]))
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert launches(lambda: run(x, weight, norm))[1] == 1  # noqa: B023

x, weight = inputs(5, 64)
for given in ((x, x.clone()), (x.T.contiguous().T, x), (x[None], x[None].clone())):
    torch.library.opcheck(ops._opaque_add_rmsnorm, (*given, weight, 1e-5))
assert ops.add_rmsnorm(x.to("meta"), x.to("meta"), weight.to("meta"), 1)[0].shape == x.shape
assert ops.add_rmsnorm(x[:0], x[:0], weight, 1e-5)[1].shape == (0, 64)


class Block(torch.nn.Module):
    def forward(self, x, weight):
        return block(x, weight)


got, count = launches(lambda: torch.export.export(Block(), (x, weight)).module()(x, weight))
close(got, block(x, weight, plain))
assert count == 1

# The caches must be written in place, in Inductor's graph too.
shapes = [(1, 2, 1, 32), (1, 1, 1, 32), (1, 1, 1, 32), (1, 1, 8, 32), (1, 1, 8, 32)]
rest = torch.tensor([3]), torch.ones(1, 8, dtype=torch.bool), 0.2, *torch.rand(2, 1, 32).half()
ours = [torch.randn(shape).half() for shape in shapes]
theirs = [each.clone() for each in ours]
torch.library.opcheck(ops._opaque_attention_step, (*ours, *rest))
close(
    torch.compile(ops.attention_step, fullgraph=True)(*ours, *rest),
    ops._attention_step.fallback(*theirs, *rest),
)
close(ours, theirs)
assert torch.equal(ours[4][:, :, 3:4], ours[2])
