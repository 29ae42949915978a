"""Softmax with an aligned row interior, held in registers where it fits."""

import torch
import triton
import triton.language as tl

# mode 3, 2: persistent, row in registers, with that many pipeline stages
# mode 1: one program a row, row in registers
# mode 0, 4: two passes through L2, with 16 or 8 elements a thread
SPACE = {"mode": [3, 1, 0, 2, 4], "warps": [16, 32]}

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def interior(row, COLS: tl.constexpr):
    # The start and length of the row's part that is made of whole 16-byte words.
    first = tl.cast(row, tl.int64) * COLS
    base = ((first + 7) // 8) * 8
    head = (base - first).to(tl.int32)
    count = (tl.maximum(COLS - head, 0) // 8) * 8
    return base, count


@triton.jit
def edges(row, COLS: tl.constexpr):
    # The up to 7 elements on each side of the interior.
    first = tl.cast(row, tl.int64) * COLS
    base = ((first + 7) // 8) * 8
    head = (base - first).to(tl.int32)
    count = (tl.maximum(COLS - head, 0) // 8) * 8
    lane = tl.arange(0, 16)
    col = tl.where(lane < 8, lane, head + count + lane - 8)
    live = (col < COLS) & ((lane >= 8) | (lane < head))
    return first + col, live


@triton.jit
def load_chunk(pointer, count, START: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr):
    col = START + tl.arange(0, SIZE)
    if START + SIZE + 14 <= COLS:
        values = tl.load(pointer + col)
    else:
        values = tl.load(pointer + col, col < count, -float("inf"))
    return values.to(tl.float32)


@triton.jit
def store_chunk(pointer, values, count, START: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr):
    col = START + tl.arange(0, SIZE)
    if START + SIZE + 14 <= COLS:
        tl.store(pointer + col, values.to(pointer.dtype.element_ty))
    else:
        tl.store(pointer + col, values.to(pointer.dtype.element_ty), col < count)


@triton.jit
def finish_row(x, y, row, edge, COLS: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    base, count = interior(row, COLS)
    a = load_chunk(x + base, count, 0, A, COLS)
    b = load_chunk(x + base, count, A, B, COLS)
    c = load_chunk(x + base, count, A + B, C, COLS)
    e = edge.to(tl.float32)
    top = tl.maximum(
        tl.maximum(tl.max(a, 0), tl.max(b, 0)),
        tl.maximum(tl.max(c, 0), tl.max(e, 0)),
    )
    a = tl.exp2((a - top) * LOG2E)
    b = tl.exp2((b - top) * LOG2E)
    c = tl.exp2((c - top) * LOG2E)
    e = tl.exp2((e - top) * LOG2E)
    scale = 1.0 / (tl.sum(a, 0) + tl.sum(b, 0) + tl.sum(c, 0) + tl.sum(e, 0))
    store_chunk(y + base, a * scale, count, 0, A, COLS)
    store_chunk(y + base, b * scale, count, A, B, COLS)
    store_chunk(y + base, c * scale, count, A + B, C, COLS)
    places, live = edges(row, COLS)
    tl.store(y + places, (e * scale).to(y.dtype.element_ty), live)


@triton.jit
def resident(x, y, COLS: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    row = tl.program_id(0)
    places, live = edges(row, COLS)
    edge = tl.load(x + places, live, -float("inf"))
    finish_row(x, y, row, edge, COLS, A, B, C)


@triton.jit
def persistent(
    x, y, rows,
    COLS: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):
    start = tl.program_id(0)
    places, live = edges(start, COLS)
    edge = tl.load(x + places, live, -float("inf"))
    for row in tl.range(start, rows, STEP, num_stages=STAGES):
        # The edges are too narrow for asynchronous copies, so fetch them a row ahead.
        next_places, next_live = edges(tl.minimum(row + STEP, rows - 1), COLS)
        next_edge = tl.load(x + next_places, next_live, -float("inf"))
        finish_row(x, y, row, edge, COLS, A, B, C)
        edge = next_edge


@triton.jit
def streaming(x, y, COLS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0)
    base, count = interior(row, COLS)
    places, live = edges(row, COLS)
    edge = tl.load(x + places, live, -float("inf"))
    source = x + base
    target = y + base
    lane = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]

    tops = tl.full((BLOCK // 8,), -1.0e30, tl.float32)
    sums = tl.zeros((BLOCK // 8,), tl.float32)
    ahead = tl.load(source + lane, lane < count, -float("inf"))
    for i in range(BLOCKS):
        values = ahead.to(tl.float32)
        col = (i + 1) * BLOCK + lane
        ahead = tl.load(source + col, col < count, -float("inf"))
        higher = tl.maximum(tops, tl.max(values, 1))
        terms = tl.exp2((values - higher[:, None]) * LOG2E)
        sums = sums * tl.exp2((tops - higher) * LOG2E) + tl.sum(terms, 1)
        tops = higher

    e = edge.to(tl.float32)
    top = tl.maximum(tl.max(tops, 0), tl.max(e, 0))
    e = tl.exp2((e - top) * LOG2E)
    scale = 1.0 / (tl.sum(sums * tl.exp2((tops - top) * LOG2E), 0) + tl.sum(e, 0))
    tl.store(y + places, (e * scale).to(y.dtype.element_ty), live)

    # Backwards, so that what was read last is found in the cache first.
    for j in range(BLOCKS):
        back = (BLOCKS - 1 - j) * BLOCK + lane
        again = tl.load(source + back, back < count, -float("inf"), eviction_policy="evict_first")
        result = tl.exp2((again.to(tl.float32) - top) * LOG2E) * scale
        tl.store(target + back, result.to(y.dtype.element_ty), back < count, eviction_policy="evict_first")


def floor_power(n):
    return 1 << (n.bit_length() - 1)


def run(x, *, mode, warps):
    rows, cols = x.shape
    y = torch.empty_like(x)

    a = floor_power(cols)
    b = floor_power(max(cols - a, 1024))
    c = triton.next_power_of_2(max(cols - a - b, 1024))

    if mode in (1, 2, 3) and cols >= 4096 and a + b + c <= 53248:
        if cols < 32768:
            resident[(rows,)](x, y, cols, a, b, c, num_warps=8 if cols < 16384 else 16)
        elif mode == 1:
            resident[(rows,)](x, y, cols, a, b, c, num_warps=warps)
        else:
            programs = min(rows, 132)
            persistent[(programs,)](x, y, rows, cols, a, b, c, programs, mode, num_warps=warps)
    else:
        widest = warps * 32 * (8 if mode == 4 else 16)
        block = min(widest, max(32, triton.next_power_of_2(cols)))
        used = max(1, min(warps, block // 256))
        streaming[(rows,)](x, y, cols, block, triton.cdiv(cols, block), num_warps=used)
    return y
