"""A plain, correct cross-entropy for the specimens to edit: one program a row, then their mean."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_losses(logits, targets, losses, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top = -1e30
    total = 0.0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * cols + col, col < cols, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
    target = tl.load(targets + row)
    chosen = tl.load(logits + row * cols + target, target != -100, 0.0).to(tl.float32)
    tl.store(losses + row, top + tl.log(total) - chosen)


@triton.jit
def mean(losses, targets, loss, rows, BLOCK: tl.constexpr):
    total = 0.0
    count = 0
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        counts = tl.load(targets + row, row < rows, -100) != -100
        total += tl.sum(tl.load(losses + row, counts, 0.0), 0)
        count += tl.sum(counts.to(tl.int32), 0)
    tl.store(loss, (total / count).to(loss.dtype.element_ty))


def run(logits, targets):
    rows, cols = logits.shape
    losses, loss = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(())
    row_losses[(rows,)](logits, targets, losses, cols, BLOCK=4096)
    mean[(1,)](losses, targets, loss, rows, BLOCK=4096)
    return loss
