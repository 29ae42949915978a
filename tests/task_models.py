"""Each task as a kernel would compute it, in float32 NumPy, with switches for liberties and bugs.

A model takes the workload, `low` (which rounds to its dtype), a set of switches, and the inputs.
"""

import math
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np

from autoresearch.judge.values import SecretValues
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.tasks.fused_linear import FusedLinear


def drawn(workload, distribution, seed=0):
    """The judge's source of values, but seeded, and the inputs that it gives."""
    arrays, generator = NumpyArrays(), np.random.default_rng(seed)
    arrays.normal = lambda count, _: generator.standard_normal(count, np.float32)
    values = SecretValues(arrays, workload.dtype, distribution)
    with mock.patch("secrets.SystemRandom", return_value=random.Random(seed)):
        return values, workload.generate(values)


def widened(inputs, dtype):
    return [x if type(x) is float or x.dtype.kind in "iub" else x.astype(dtype) for x in inputs]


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


def flash(task, low, switches, q, k, v, visible, mask=True, scale=None):
    """Tiles of 64 keys with a running maximum. A query sees `visible` keys, where `mask` does."""
    heads = np.arange(task.heads)
    reads = heads % task.kv_heads if "wrong kv head" in switches else heads // task.group
    k, v = k[:, reads], v[:, reads]
    visible = (
        visible + ("sees one more" in switches) - ("sees one less" in switches) * (visible > 70)
    )
    factor = math.log2(math.e) / math.sqrt(task.head_dim + ("wrong scale" in switches) * 8)
    factor = math.log2(math.e) * scale if scale else factor
    shown = (np.arange(task.seq) < visible) & mask
    if "scales q first" in switches:
        q, factor = low(q * factor), 1
    top = np.full((*q.shape[:3], 1), 0 if switches & {"starts at 0", "no max"} else -1e30, "f4")
    total = out = 0
    for start in range(0, task.seq, 64):
        tile = slice(start, start + 64)
        scores = product(q, k[:, :, tile], low, switches - {"16-bit sums"}) * factor
        scores = np.where(shown[..., tile], scores, -np.inf)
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


def normed(norm, low, switches, x, weight=None, *rest):
    """Over the last axis. `rest` is the bias, if there is one, and eps."""
    if norm == "none" or "no norm" in switches:
        return x
    rows, task = x.reshape(-1, x.shape[-1]), SimpleNamespace(cols=x.shape[-1])
    if norm == "layer":
        return layernorm(task, low, switches, rows, weight, *rest).reshape(x.shape)
    weight = weight + (norm == "rms_offset" and "no offset" not in switches)
    weight = low(weight) if "rounds each step" in switches else weight
    return add_rmsnorm(task, low, switches, rows, 0, weight, *rest)[0].reshape(x.shape)


def normed_products(task, low, switches, inputs, endings):
    named = {each.name: value for each, value in zip(task.inputs, inputs, strict=True)}
    step = low if "rounds each step" in switches else np.asarray
    x = low(normed(task.norm, low, switches, inputs[0], *(named[o.name] for o in task.norm_inputs)))
    if "drops the last" in switches:
        x[:, -1] = 0
    for end in endings:
        weight = named["w" + end].T if task.options.get("layout") == "plain" else named["w" + end]
        bias = named.get("bias" + end, 0) * (f"no bias{end}" not in switches)
        yield step(step(product(x, weight, low, switches)) + bias)


def activated(activation, switches, x):
    if "other gelu" in switches:
        activation = "gelu" if activation == "gelu_tanh" else "gelu_tanh"
    match activation:
        case "silu":
            return silu(x, switches)
        case "gelu":
            return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)).astype("f4")) / 2
        case "gelu_tanh":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return np.maximum(x, 0) if activation == "relu" else x


def fused_linear(task, low, switches, *inputs):
    step = low if "rounds each step" in switches else np.asarray
    parts = [*normed_products(task, low, switches, inputs, ["", "_up"][: 1 + task.gate])]
    y, *up = parts[::-1] if "swapped" in switches else parts
    residual = inputs[-1 - len(task.norm_inputs)] if task.residual else 0
    if "adds the residual first" in switches:
        y, residual = y + residual, 0
    y = step(step(activated(task.activation, switches, y)) * math.prod(up))
    return y + residual * ("no residual" not in switches)


def dequantised(task, switches, x, *rest):
    """The same layer as a `fused_linear`, and its inputs."""
    bits, weights, count = int(task.format[-1]), [], 3 + 3 * task.gate
    for first in range(0, count, 3):
        w, scales, offsets = rest[first : first + 3]
        scales = rest[1] if "one set of scales" in switches else scales
        shifts = np.arange(0, 32, bits, dtype=np.uint32)[:: -1 if "high first" in switches else 1]
        codes = (w[..., None] >> shifts & 2**bits - 1).reshape(*scales.shape, -1).astype(x.dtype)
        weight = codes * scales[..., None] + offsets[..., None] * ("no offsets" not in switches)
        weights.append(weight.reshape(task.n, task.k))
    shared = {k: v for k, v in task.options.items() if k not in ("format", "group_size")}
    return FusedLinear(dtype=task.dtype, **task.sizes, **shared), [x, *weights, *rest[count:]]


def fused_quant_linear(task, low, switches, *inputs):
    dense, operands = dequantised(task, switches, *inputs)
    if "rounds each step" in switches:
        operands[1 : 2 + task.gate] = map(low, operands[1 : 2 + task.gate])
    return fused_linear(dense, low, switches, *operands)


def fused_qkv(task, low, switches, *inputs):
    q, k, v = normed_products(task, low, switches, inputs, ["_q", "_k", "_v"])
    return (q, v, k) if "swapped" in switches else (q, k, v)


def rotated(task, low, switches, x, cos, sin):
    step = low if "rounds each step" in switches else np.asarray
    places = np.arange(task.head_dim)
    interleaved = (task.rope == "interleaved") != ("other pairing" in switches)
    first, second = places.reshape(-1, 2).T if interleaved else places.reshape(2, -1)
    turned = np.empty_like(x)
    turned[..., first], turned[..., second] = -x[..., second], x[..., first]
    if "half of the angles" in switches:
        cos, sin = cos.copy(), sin.copy()
        cos[:, second], sin[:, second] = cos[:, first], sin[:, first]
    rows = slice(1 if "the first row's angles" in switches else None)
    sin = -sin if "turns backwards" in switches else sin
    return step(x * cos[rows, None, None]) + step(turned * sin[rows, None, None])


def attention_step(task, low, switches, q, k, v, k_cache, v_cache, position, mask, scale, *rest):
    step = low if "rounds each step" in switches else np.asarray

    def treated(x, which):
        which = 0 if "one norm weight" in switches else which
        norm = [] if task.norm == "none" else [rest[which - 3], rest[-1]]
        x = step(normed(task.norm, low, switches, x, *norm))
        return low(x if task.rope == "none" else rotated(task, low, switches, x, *rest[:2]))

    def written(cache, row, at=position[0]):
        cache = cache.copy()
        cache[:, :, at] = row[:, :, 0]
        return cache

    q, key = treated(q, 0), treated(k, 1)
    keys, values = written(k_cache, key), written(v_cache, v)
    seen = (k_cache, v_cache) if "reads before it writes" in switches else (keys, values)
    visible = position[0] + 1 if "stops at the position" in switches else task.seq
    if "mask as a length" in switches:
        mask = np.arange(task.seq) < mask.sum(-1, keepdims=True)
    if "always sees itself" in switches:
        mask = mask | (np.arange(task.seq) == position)
    mask = (mask[:1] if "the first mask" in switches else mask)[:, None, None]
    scale = None if "usual scale" in switches else scale
    o = flash(task, low, switches, q, *seen, visible, mask | ("no mask" in switches), scale)
    stored_keys = {
        "writes no key": k_cache,
        "writes the raw key": written(k_cache, k),
        "writes one place early": written(k_cache, key, position[0] - 1),
        "writes twice": written(keys, key, position[0] - 1),
    }
    keys = next((stored_keys[switch] for switch in switches & stored_keys.keys()), keys)
    return o, keys, v_cache if "writes no value" in switches else values
