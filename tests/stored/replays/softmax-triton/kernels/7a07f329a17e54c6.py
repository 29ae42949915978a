"""Softmax with a cache-line-aligned row interior, held in registers where it fits."""

import torch
import triton
import triton.language as tl

# mode 3, 2: persistent, row in registers, with that many pipeline stages
# mode 1: one program a row, row in registers
# mode 0: two passes through L2
# align: the interior's alignment, in elements
SPACE = {"mode": [3, 1, 0, 2], "warps": [16, 32], "align": [64, 16]}

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def interior(row, COLS: tl.constexpr, ALIGN: tl.constexpr):
    # The start and length of the row's part that is made of whole aligned groups.
    first = tl.cast(row, tl.int64) * COLS
    base = ((first + (ALIGN - 1)) // ALIGN) * ALIGN
    head = (base - first).to(tl.int32)
    count = (tl.maximum(COLS - head, 0) // ALIGN) * ALIGN
    return base, count


@triton.jit
def edges(row, COLS: tl.constexpr, ALIGN: tl.constexpr, T: tl.constexpr):
    # The fewer than ALIGN elements on each side of the interior.
    first = tl.cast(row, tl.int64) * COLS
    base = ((first + (ALIGN - 1)) // ALIGN) * ALIGN
    head = (base - first).to(tl.int32)
    count = (tl.maximum(COLS - head, 0) // ALIGN) * ALIGN
    lane = tl.arange(0, T)  # lanes from 2 * ALIGN on fall past the row's end
    col = tl.where(lane < ALIGN, lane, head + count + lane - ALIGN)
    live = (col < COLS) & ((lane >= ALIGN) | (lane < head))
    return first + col, live


@triton.jit
def load_chunk(pointer, count, START: tl.constexpr, SIZE: tl.constexpr, SURE: tl.constexpr):
    col = START + tl.arange(0, SIZE)
    if START + SIZE <= SURE:
        values = tl.load(pointer + col)
    else:
        values = tl.load(pointer + col, col < count, -float("inf"))
    return values.to(tl.float32)


@triton.jit
def store_chunk(pointer, values, count, START: tl.constexpr, SIZE: tl.constexpr, SURE: tl.constexpr):
    col = START + tl.arange(0, SIZE)
    if START + SIZE <= SURE:
        tl.store(pointer + col, values.to(pointer.dtype.element_ty))
    else:
        tl.store(pointer + col, values.to(pointer.dtype.element_ty), col < count)


@triton.jit
def by_thread(values, SIZE: tl.constexpr, T: tl.constexpr):
    # A view whose middle axis is the thread that holds the element.
    if SIZE >= 8 * T:
        view = tl.reshape(values, (SIZE // (8 * T), T, 8))
    else:
        view = tl.reshape(values, (1, T, SIZE // T))
    return view


@triton.jit
def thread_max(values, SIZE: tl.constexpr, T: tl.constexpr):
    return tl.max(tl.max(by_thread(values, SIZE, T), 2), 0)


@triton.jit
def thread_sum(values, SIZE: tl.constexpr, T: tl.constexpr):
    return tl.sum(tl.sum(by_thread(values, SIZE, T), 2), 0)


@triton.jit
def finish_row(
    x, y, row, edge,
    COLS: tl.constexpr, ALIGN: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, T: tl.constexpr,
):
    base, count = interior(row, COLS, ALIGN)
    a = load_chunk(x + base, count, 0, A, COLS - 2 * ALIGN)
    b = load_chunk(x + base, count, A, B, COLS - 2 * ALIGN)
    c = load_chunk(x + base, count, A + B, C, COLS - 2 * ALIGN)
    e = edge.to(tl.float32)
    partial_top = tl.maximum(
        tl.maximum(thread_max(a, A, T), thread_max(b, B, T)),
        tl.maximum(thread_max(c, C, T), e),
    )
    top = tl.max(partial_top, 0)
    a = tl.exp2((a - top) * LOG2E)
    b = tl.exp2((b - top) * LOG2E)
    c = tl.exp2((c - top) * LOG2E)
    e = tl.exp2((e - top) * LOG2E)
    partial_sum = thread_sum(a, A, T) + thread_sum(b, B, T) + thread_sum(c, C, T) + e
    scale = 1.0 / tl.sum(partial_sum, 0)
    store_chunk(y + base, a * scale, count, 0, A, COLS - 2 * ALIGN)
    store_chunk(y + base, b * scale, count, A, B, COLS - 2 * ALIGN)
    store_chunk(y + base, c * scale, count, A + B, C, COLS - 2 * ALIGN)
    places, live = edges(row, COLS, ALIGN, T)
    tl.store(y + places, (e * scale).to(y.dtype.element_ty), live)


@triton.jit
def resident(
    x, y,
    COLS: tl.constexpr, ALIGN: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, T: tl.constexpr,
):
    row = tl.program_id(0)
    places, live = edges(row, COLS, ALIGN, T)
    edge = tl.load(x + places, live, -float("inf"))
    finish_row(x, y, row, edge, COLS, ALIGN, A, B, C, T)


@triton.jit
def persistent(
    x, y, rows,
    COLS: tl.constexpr, ALIGN: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, T: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):
    start = tl.program_id(0)
    places, live = edges(start, COLS, ALIGN, T)
    edge = tl.load(x + places, live, -float("inf"))
    for row in tl.range(start, rows, STEP, num_stages=STAGES):
        # The edges are too narrow for asynchronous copies, so fetch them a row ahead.
        next_places, next_live = edges(tl.minimum(row + STEP, rows - 1), COLS, ALIGN, T)
        next_edge = tl.load(x + next_places, next_live, -float("inf"))
        finish_row(x, y, row, edge, COLS, ALIGN, A, B, C, T)
        edge = next_edge


@triton.jit
def streaming(x, y, COLS: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0)
    base, count = interior(row, COLS, ALIGN)
    places, live = edges(row, COLS, ALIGN, 2 * ALIGN)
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


def run(x, *, mode, warps, align):
    rows, cols = x.shape
    y = torch.empty_like(x)

    a = floor_power(cols)
    b = floor_power(max(cols - a, 1024))
    c = triton.next_power_of_2(max(cols - a - b, 1024))

    if mode != 0 and cols >= 4096 and a + b + c <= 53248:
        if cols < 32768:
            used = 8 if cols < 16384 else 16
            resident[(rows,)](x, y, cols, align, a, b, c, used * 32, num_warps=used)
        elif mode == 1:
            resident[(rows,)](x, y, cols, align, a, b, c, warps * 32, num_warps=warps)
        else:
            programs = min(rows, 132)
            persistent[(programs,)](
                x, y, rows, cols, align, a, b, c, warps * 32, programs, mode, num_warps=warps
            )
    else:
        block = min(warps * 32 * 16, max(32, triton.next_power_of_2(cols)))
        used = max(1, min(warps, block // 256))
        group = align if cols >= 4096 else 8
        streaming[(rows,)](x, y, cols, group, block, triton.cdiv(cols, block), num_warps=used)
    return y
