"""Attention for Hopper in Gluon, with specialised warps: one copies, and two groups compute.

The producer keeps a ring of key and value blocks full through the copy engine (TMA). Each consumer
owns 64 queries. It starts the next block's scores together with the last block's values, and does
the softmax while they run; with `take_turns`, one consumer's softmax also runs under the other's
products. Keys are visited from the last block back, so only the first step needs a mask.

Programs are persistent. Each takes a long causal tile and then a short one, to even out the work.
"""

import functools
import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SPACE = {
    "stages": [2, 3],
    "take_turns": [True, False],
    "overlap": [True, False],
}

BLOCK = gl.constexpr(128)
ROWS = gl.constexpr(64)
# Triton has renamed these since 3.6.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def supports(case, params):
    return (
        case.device.capability == 90
        and case.dtype != "float32"
        and case.head_dim in (64, 128)
        and case.head_dim * params["stages"] <= 256
    )


@gluon.jit
def barriers(LENGTH: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [LENGTH, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(LENGTH):
        mbarrier.init(made.index(place), count=ARRIVALS)
    return made


@gluon.jit
def new_ring(source, LENGTH: gl.constexpr, READERS: gl.constexpr):
    """Blocks in shared memory, each with a barrier for being full and one for being free."""
    shape: gl.constexpr = [LENGTH, 1, source.block_shape[1], source.block_shape[2]]
    blocks = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return blocks, barriers(LENGTH, 1), barriers(LENGTH, READERS)


@gluon.jit
def fill(ring, count, source, head, row):
    blocks, full, free = ring
    place, lap = count % blocks.shape[0], count // blocks.shape[0]
    mbarrier.wait(free.index(place), lap & 1 ^ 1)
    mbarrier.expect(full.index(place), source.block_type.nbytes)
    async_load(source, [head, row, 0], full.index(place), blocks.index(place))


@gluon.jit
def take(ring, count):
    blocks, full, _ = ring
    place, lap = count % blocks.shape[0], count // blocks.shape[0]
    mbarrier.wait(full.index(place), lap & 1)
    return blocks.index(place).reshape([blocks.shape[2], blocks.shape[3]])


@gluon.jit
def release(ring, count):
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]))


@gluon.jit
def locate(tile, seq, CAUSAL: gl.constexpr):
    """A tile's head, its first query, and the blocks of keys that it sees."""
    tiles = gl.cdiv(seq, BLOCK)
    place = tile % tiles
    block = place // 2 if place % 2 else tiles - 1 - place // 2
    return tile // tiles, block * BLOCK, block + 1 if CAUSAL else tiles


@gluon.jit
def produce(sources, rings, work, group, CAUSAL: gl.constexpr):
    q, k, v = sources
    queries, keys, values = rings
    seq, tiles, span = work
    gdc_wait()
    gdc_launch_dependents()
    done, count = 0, 0
    for first in range(gl.program_id(0) * span, tiles, gl.num_programs(0) * span):
        for tile in range(first, gl.minimum(first + span, tiles)):
            head, row, steps = locate(tile, seq, CAUSAL)
            for step in range(steps):
                fill(keys, count, k, head // group, (steps - 1 - step) * BLOCK)
                if step == 0:
                    fill(queries, 2 * done, q, head, row)
                    fill(queries, 2 * done + 1, q, head, row + ROWS)
                fill(values, count, v, head // group, (steps - 1 - step) * BLOCK)
                count += 1
            done += 1


@gluon.jit
def weigh(scores, top, total, SCALE: gl.constexpr):
    """One step of the running softmax, in base 2. Also gives what earlier sums must shrink by."""
    higher = gl.maximum(top, gl.max(scores, 1) * SCALE)
    weights, shrink = gl.exp2(scores * SCALE - higher[:, None]), gl.exp2(top - higher)
    return weights, higher, total * shrink + gl.sum(weights, 1), shrink


@gluon.jit
def consume(
    o, staging, rings, turns, work,
    ME: gl.constexpr, SCALE: gl.constexpr, CAUSAL: gl.constexpr, TAKE_TURNS: gl.constexpr,
):  # fmt: skip
    queries, keys, values = rings
    seq, tiles, span = work
    DIM: gl.constexpr = o.block_shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    A_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    blank = gl.zeros([ROWS, BLOCK], gl.float32, SCORES)
    done, count = 0, 0
    for first in range(gl.program_id(0) * span, tiles, gl.num_programs(0) * span):
        for tile in range(first, gl.minimum(first + span, tiles)):
            head, row, steps = locate(tile, seq, CAUSAL)
            row += ME * ROWS
            q = take(queries, 2 * done + ME)
            k = take(keys, count).permute([1, 0])
            if TAKE_TURNS:
                mbarrier.wait(turns.index(ME), count & 1 ^ (1 - ME))
            scores = warpgroup_mma(q, k, blank, use_acc=False, is_async=True)
            if TAKE_TURNS:
                mbarrier.arrive(turns.index(1 - ME))
            scores = warpgroup_mma_wait(0, deps=[scores])
            release(keys, count)

            key = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))[None, :]
            if CAUSAL:  # A key past the end is then seen only by queries that are not stored.
                seen = key <= ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None]
            else:
                seen = key < seq - (steps - 1) * BLOCK
            top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
            scores = gl.where(seen, scores, -float("inf"))
            weights, top, total, shrink = weigh(scores, top, gl.zeros_like(top), SCALE)
            p = gl.convert_layout(weights.to(o.dtype), OPERAND)
            sums = gl.zeros([ROWS, DIM], gl.float32, SUMS)

            for _ in range(1, steps):
                k = take(keys, count + 1).permute([1, 0])
                if TAKE_TURNS:
                    mbarrier.wait(turns.index(ME), count & 1 ^ ME)
                started = warpgroup_mma(q, k, blank, use_acc=False, is_async=True)
                added = warpgroup_mma(p, take(values, count), sums, is_async=True)
                if TAKE_TURNS:
                    mbarrier.arrive(turns.index(1 - ME))
                scores = warpgroup_mma_wait(1, deps=[started])
                release(keys, count + 1)
                weights, top, total, shrink = weigh(scores, top, total, SCALE)
                # Long since there; but without this, ptxas moves the next wait above the softmax.
                take(values, count)
                sums, weights, p = warpgroup_mma_wait(0, deps=[added, weights, p])
                release(values, count)
                sums *= gl.convert_layout(shrink, A_ROW)[:, None]
                p = gl.convert_layout(weights.to(o.dtype), OPERAND)
                count += 1

            release(queries, 2 * done + ME)
            sums = warpgroup_mma(p, take(values, count), sums)
            release(values, count)
            result = sums * gl.convert_layout(1 / total, A_ROW)[:, None]
            tma.store_wait(0)
            staging.reshape([ROWS, DIM]).store(result.to(o.dtype))
            fence_async_shared()
            async_store(o, [head, row, 0], staging)
            done, count = done + 1, count + 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["seq", "tiles", "span", "group"])
def attention(
    q, k, v, o, seq, tiles, span, group,
    SCALE: gl.constexpr, CAUSAL: gl.constexpr, STAGES: gl.constexpr, TAKE_TURNS: gl.constexpr,
):  # fmt: skip
    rings = new_ring(q, 2, 1), new_ring(k, STAGES, 2), new_ring(v, STAGES, 2)
    upper = gl.allocate_shared_memory(o.dtype, o.block_shape, o.layout)
    lower = gl.allocate_shared_memory(o.dtype, o.block_shape, o.layout)
    turns, work = barriers(2, 1), (seq, tiles, span)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (o, upper, rings, turns, work, 0, SCALE, CAUSAL, TAKE_TURNS)),
            (consume, (o, lower, rings, turns, work, 1, SCALE, CAUSAL, TAKE_TURNS)),
            (produce, ((q, k, v), rings, work, group, CAUSAL)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


def by_head(tensor, rows):
    """With heads as an axis of their own, the copy engine clips a ragged sequence."""
    return TensorDescriptor.from_tensor(tensor.flatten(0, 1), [1, rows, tensor.shape[3]], LAYOUT)


def run(q, k, v, *, causal, stages, take_turns, overlap):
    batch, heads, seq, head_dim = q.shape
    o = torch.empty_like(q)
    tiles, most = batch * heads * -(-seq // BLOCK.value), processors(q.device)
    span = 2 if causal and tiles > most else 1
    attention[(min(-(-tiles // span), most),)](
        by_head(q, ROWS.value), by_head(k, BLOCK.value), by_head(v, BLOCK.value),
        by_head(o, ROWS.value), seq, tiles, span, heads // k.shape[1],
        math.log2(math.e) / math.sqrt(head_dim), causal, stages, take_turns,
        num_warps=4, launch_pdl=overlap,
    )  # fmt: skip
    return o
