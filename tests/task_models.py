"""Each task as a kernel would compute it, in float32 NumPy, with switches for liberties and bugs.

A model takes the workload, `low` (which rounds to its dtype), a set of switches, and the inputs.
"""

import math

import numpy as np

from autoresearch.judge.values import SecretValues
from autoresearch.numpy_arrays import NumpyArrays


def drawn(workload, distribution, seed=0):
    """The judge's source of values, but seeded, and the inputs that it gives."""
    arrays, generator = NumpyArrays(), np.random.default_rng(seed)
    arrays.normal = lambda count, _: generator.standard_normal(count, np.float32)
    values = SecretValues(arrays, workload.dtype, distribution)
    return values, workload.generate(values)


def widened(inputs, dtype):
    return [x if type(x) is float or x.dtype.kind in "iu" else x.astype(dtype) for x in inputs]


def summed(x, low, switches):
    """Over the last axis, in 32 lanes that each add in sequence."""
    lanes = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    if "16-bit sums" not in switches:
        return np.cumsum(lanes, axis=1)[:, -1].sum(-1, keepdims=True)
    total = 0
    for step in range(lanes.shape[1]):
        total = low(total + lanes[:, step])
    return total.sum(-1, keepdims=True)


def product(a, b, low, switches):
    """`a @ b.T` in steps of 16, as a tensor core takes it."""
    if "tf32" in switches:
        a, b = ((x.view(np.uint32) & ~np.uint32(0x1FFF)).view(np.float32) for x in (a, b))
    total = np.float32(0)
    for k in range(0, a.shape[-1], 16):
        total = total + a[..., k : k + 16] @ b[..., k : k + 16].mT
        total = low(total) if "16-bit sums" in switches else total
    return total


def layernorm(task, low, switches, x, weight, bias, eps):
    mean = summed(x, low, switches) / task.cols
    variance = summed((x - mean) ** 2, low, switches) / (task.cols - ("unbiased" in switches))
    if switches & {"one pass", "one shifted pass"}:
        origin = x[:, :1] if "one shifted pass" in switches else 0
        variance = np.mean((x - origin) ** 2, -1, keepdims=True)
        variance = np.maximum(variance - np.mean(x - origin, -1, keepdims=True) ** 2, 0)
    step = low if "rounds each step" in switches else np.asarray
    normed = step(
        (x - mean * ("no mean" not in switches))
        / np.sqrt(variance + eps * ("no eps" not in switches))
    )
    return step(normed * weight) + bias * ("no bias" not in switches)


def add_rmsnorm(task, low, switches, x, residual, weight, eps):
    step = low if "rounds each step" in switches else np.asarray
    total = step(x + residual)
    squares = (x if "norm of x alone" in switches else total) ** 2
    squares = low(squares) if "16-bit squares" in switches else squares
    root = np.sqrt(summed(squares, low, switches) / task.cols + eps * ("no eps" not in switches))
    return step(total / root) * weight, x if "returns x" in switches else total


def reduce(task, low, switches, x):
    x = x[:, :-1] if "drops the last" in switches else x
    if task.op == "sum":
        return summed(x, low, switches)[:, 0]
    start = 0 if "starts at 0" in switches else -1e4 if "starts at -1e4" in switches else -np.inf
    return x.max(-1, initial=start)


def silu(x, switches):
    if "exp over exp" in switches:
        return x * np.exp(x) / (1 + np.exp(x))
    return x / (1 + np.exp2(x * (-1.702 if "gelu" in switches else -1) * math.log2(math.e)))


def swiglu(task, low, switches, gate, up):
    gate, up = (up, gate) if "swapped" in switches else (gate, up)
    return (low if "rounds each step" in switches else np.asarray)(silu(gate, switches)) * up


def swiglu_mlp(task, low, switches, x, w_gate, w_up, w_down):
    step = low if "rounds each step" in switches else np.asarray
    gate, up = (step(product(x, weight, low, switches)) for weight in (w_gate, w_up))
    hidden = low(swiglu(task, low, switches, gate, up))
    if "drops the last" in switches:
        hidden[:, -1] = 0
    return product(hidden, w_down, low, switches)


def cross_entropy(task, low, switches, logits, targets):
    chosen, counts = logits[np.arange(task.rows), targets.clip(0)], targets != -100
    if "drops a tile" in switches:
        logits = np.delete(logits, slice(256, 384), axis=1)
    logits = logits[:, :-1] if "drops the last" in switches else logits
    top = logits.max(-1, keepdims=True) * ("no max" not in switches)
    if "max of the first tile" in switches:
        top = logits[:, :128].max(-1, keepdims=True)
    totals = (top + np.log(summed(np.exp(logits - top), low, switches)))[:, 0]
    losses = (low(totals) if "16-bit logsumexp" in switches else totals) - chosen
    counts |= "ignores nothing" in switches
    counts[-1] &= "drops the last row" not in switches
    losses = (low(losses) if "rounds each step" in switches else losses)[counts]
    divisor = task.rows if "divides by rows" in switches else len(losses) + ("one more" in switches)
    return np.cumsum(np.append(losses, np.float32(0)))[-1] / np.float32(divisor)


def rope(task, low, switches, x, cos, sin):
    step = low if "rounds each step" in switches else np.asarray
    places = np.arange(task.head_dim)
    interleaved = task.interleaved != ("other pairing" in switches)
    first, second = places.reshape(-1, 2).T if interleaved else places.reshape(2, -1)
    sin = -sin if "turns backwards" in switches else sin
    a, b, y = x[..., first], x[..., second], np.empty_like(x)
    y[..., first], y[..., second] = step(a * cos) - step(b * sin), step(b * cos) + step(a * sin)
    return y


def flash(task, low, switches, q, k, v, visible):
    """Tiles of 64 keys with a running maximum. Each query sees `visible` keys."""
    heads = np.arange(task.heads)
    reads = heads % task.kv_heads if "wrong kv head" in switches else heads // task.group
    k, v = k[:, reads], v[:, reads]
    visible = (
        visible + ("sees one more" in switches) - ("sees one less" in switches) * (visible > 70)
    )
    factor = math.log2(math.e) / math.sqrt(task.head_dim + ("wrong scale" in switches) * 8)
    if "scales q first" in switches:
        q, factor = low(q * factor), 1
    top = np.full((*q.shape[:3], 1), 0 if switches & {"starts at 0", "no max"} else -np.inf, "f4")
    total = out = 0
    for start in range(0, task.seq, 64):
        tile = slice(start, start + 64)
        scores = product(q, k[:, :, tile], low, switches - {"16-bit sums"}) * factor
        scores = np.where(np.arange(task.seq)[tile] < visible, scores, -np.inf)
        new = top if "no max" in switches else np.maximum(top, scores.max(-1, keepdims=True))
        weights, decay = np.exp2(scores - new), np.exp2(top - new)
        total = total * decay + weights.sum(-1, keepdims=True)
        out = out * (1 if "no rescaling" in switches else decay) + low(weights) @ v[:, :, tile]
        top, out = new, low(out) if "16-bit sums" in switches else out
    return out / total * (1.02 if "2% off" in switches else 1)


def attention(task, low, switches, q, k, v):
    causal = task.causal != ("other mask" in switches)
    visible = np.arange(1, task.seq + 1)[:, None] if causal else task.seq
    return flash(task, low, switches, q, k, v, visible)


def decode_attention(task, low, switches, q, k, v, lengths):
    lengths = lengths[:1] if "the first length" in switches else lengths
    visible = task.seq if "ignores lengths" in switches else lengths[:, None, None, None]
    return flash(task, low, switches, q, k, v, visible)
