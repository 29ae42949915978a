"""Code written by hand: other spellings of each task, and near misses that must be left alone."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as f  # noqa: E402

from autoresearch.backends.cuda_triton.model import sites  # noqa: E402
from autoresearch.backends.cuda_triton.model.patterns import confirmation, rows  # noqa: E402

from .graph_rig import rewritten  # noqa: E402

pytestmark = pytest.mark.triton

WIDTH = 8
LINEAR = "fused_linear"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _too_large_to_confirm(monkeypatch):
    """As a prefill's sites are, where the structure and the stages' probes must do."""
    monkeypatch.setattr(confirmation, "_LARGEST_OUTPUT", 0)


def table(cases):
    return pytest.mark.parametrize(("code", "wanted"), cases.values(), ids=cases)


def rms(x, g, eps=1e-3, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps) * g


def layer(code, count):
    """Of `code(x, w, u, g)`. All axes have one length, so that a wrong one still fits."""
    shapes = (count, WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,)
    return rewritten(code, *map(torch.randn, shapes))


def tanh_gelu(y, cubic=0.044715):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * y * (1 + cubic * y * y)))


def by_hand(x, g, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().sum(-1, keepdim=True) / WIDTH + 1e-4).sqrt() * g + b


def merged(x, w, u, g):
    up, gate = f.linear(x, w).chunk(2, -1)
    return up * f.silu(gate)


def in_place(x, w, u, g):
    y = f.linear(x, w).relu_()
    y += x
    return y


def into_the_input(x, w, u, g):
    x += f.linear(x, w)


def changed_midway(x, w, u, g):
    gate = f.silu(f.linear(x, w))
    x.mul_(2)
    return gate * f.linear(x, u)


def turned_in_place(x, w, u, g):
    return f.linear(x, w).transpose_(1, 2) + 1


FEW_ROWS = {
    "matmul": (lambda x, w, u, g: x @ w.T + g, [f"{LINEAR} bias"]),
    "addmm": (lambda x, w, u, g: torch.addmm(g, x[0], w), [f"{LINEAR} bias plain"]),
    "scaled addmm": (lambda x, w, u, g: torch.addmm(g, x[0], w, alpha=2), []),
    "beside a dunder": (lambda x, w, u, g: f.linear(x, w).max() * g.__eq__(1), [LINEAR]),
    "strided weight": (lambda x, w, u, g: f.linear(x, w[::2]), []),
    "computed weight": (lambda x, w, u, g: f.linear(x, w * g), []),
    "bias by row": (lambda x, w, u, g: f.linear(x, w) + g[:, None], [LINEAR]),
    "library rms": (lambda x, w, u, g: f.rms_norm(x, [WIDTH], g) @ w.t(), [f"{LINEAR} rms"]),
    "rms by length": (
        lambda x, w, u, g: (
            (g * x / (x.norm(dim=-1, keepdim=True) ** 2 / WIDTH + 1e-4) ** 0.5) @ w.T
        ),
        [f"{LINEAR} rms"],
    ),
    "offset": (lambda x, w, u, g: rms(x, g + 1) @ w.T, [f"{LINEAR} rms_offset"]),
    "other offset": (lambda x, w, u, g: rms(x, g + 2) @ w.T, [LINEAR]),
    "other axis": (lambda x, w, u, g: rms(x, g, axis=-2) @ w.T, [LINEAR]),
    "eps outside": (
        lambda x, w, u, g: (x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * g) @ w.T,
        [LINEAR],
    ),
    "layer by hand": (lambda x, w, u, g: by_hand(x, g, u[0]) @ w.T, [f"{LINEAR} layer"]),
    "unbiased variance": (
        lambda x, w, u, g: (
            ((x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * g + u[0]) @ w.T
        ),
        [LINEAR],
    ),
    "norm also returned": (lambda x, w, u, g: ((h := rms(x, g)) @ w.T, h), ["rmsnorm", LINEAR]),
    "silu by hand": (lambda x, w, u, g: (y := x @ w.T) / (1 + (-y).exp()), [f"{LINEAR} silu"]),
    "quick gelu": (lambda x, w, u, g: (y := x @ w.T) * torch.sigmoid(1.702 * y), [LINEAR]),
    "erf": (lambda x, w, u, g: (y := x @ w.T) * (1 + (y / 2**0.5).erf()) / 2, [f"{LINEAR} gelu"]),
    "tanh gelu": (lambda x, w, u, g: tanh_gelu(x @ w.T), [f"{LINEAR} gelu_tanh"]),
    "other cubic": (lambda x, w, u, g: tanh_gelu(x @ w.T, 0.045), [LINEAR]),
    "capped relu": (lambda x, w, u, g: (y := x @ w.T).relu() - (y - 900).relu(), [LINEAR]),
    "rounded on the way": (lambda x, w, u, g: (x @ w.T).bfloat16().float().relu(), [LINEAR]),
    "merged gate": (merged, [f"{LINEAR} silu gate"]),
    "gate of another": (
        lambda x, w, u, g: f.silu(x @ w.T) * (x.cos() @ u.T),
        [LINEAR, LINEAR, "swiglu"],
    ),
    "gate also returned": (
        lambda x, w, u, g: ((a := f.silu(x @ w.T)) * (x @ u.T), a),
        [f"{LINEAR} silu", LINEAR],
    ),
    "scaled residual": (lambda x, w, u, g: torch.add(x, x @ w.T, alpha=0.5), [LINEAR]),
    "turned residual": (lambda x, w, u, g: x + (x @ w.T).transpose(1, 2), [LINEAR]),
    "in place": (in_place, [f"{LINEAR} relu residual"]),
    "into the input": (into_the_input, [LINEAR]),
    "changed midway": (changed_midway, [LINEAR, LINEAR, "swiglu"]),
    "turned in place": (turned_in_place, []),
    "beside vmap": (lambda x, w, u, g: torch.vmap(lambda row: row @ w.T)(x) @ u.T, [LINEAR]),
    "four readers": (
        lambda x, w, u, g: [f.linear(x, each) for each in (w[:4], w, u[:4], u)],
        ["fused_qkv", LINEAR],
    ),
}


@table(FEW_ROWS)
@pytest.mark.usefixtures("_too_large_to_confirm")
def test_few_rows(code, wanted):
    backend = layer(code, 1)
    assert (backend.served, backend.calls) == (wanted, len(wanted))


GEMM = "gemm linear"
MANY_ROWS = {
    "mlp": (lambda x, w, u, g: (x @ u.T * f.silu(x @ w.T)) @ w.T, ["swiglu_mlp"]),
    "geglu": (lambda x, w, u, g: (x @ u.T * f.gelu(x @ w.T)) @ w.T, [GEMM] * 3),
    "swiglu": (lambda x, w, u, g: f.silu(x @ w.T) * (x @ u.T), [GEMM, GEMM, "swiglu"]),
    "halves would be copied": (merged, [GEMM]),
    "input would be copied": (lambda x, w, u, g: x[..., :4] @ w[:4], []),
    "sum and norm": (lambda x, w, u, g: (rms(y := x + x @ w.T, g), y), [GEMM, "add_rmsnorm"]),
    "scaled sum and norm": (lambda x, w, u, g: (rms(y := x + 2 * (x @ w.T), g), y), [GEMM]),
    "layernorm": (lambda x, w, u, g: f.layer_norm(x, [WIDTH], g, u[0]), ["layernorm"]),
    "work before a norm": (lambda x, w, u, g: rms(x.cos(), g), []),
    "work after a norm": (lambda x, w, u, g: rms(x, g).cumsum(1), []),
    "norm of a transpose": (lambda x, w, u, g: rms(x.mT, g), []),
    "softmax": (lambda x, w, u, g: x.softmax(2), ["softmax"]),
    "softmax over rows": (lambda x, w, u, g: x.softmax(1), []),
    "attention written out": (lambda x, w, u, g: (x @ x.mT).softmax(-1) @ x, []),
    "rows that the data picks": (lambda x, w, u, g: x[x[..., 0] > 0] @ w.T, []),
}


@table(MANY_ROWS)
@pytest.mark.usefixtures("_too_large_to_confirm")
def test_many_rows(code, wanted):
    backend = layer(code, 3)
    assert (backend.served, backend.calls) == (wanted, len(wanted))


def in_groups(x):
    return x.repeat_interleave(2, 1)


def in_turn(x):
    return x.repeat(1, 2, 1, 1)


attend = f.scaled_dot_product_attention
PROMPTS = {
    "groups": (lambda q, k, v: attend(q, in_groups(k), in_groups(v), is_causal=True), [2]),
    "heads in turn": (lambda q, k, v: attend(q, in_turn(k), in_turn(v)), [4]),
    "other scale": (lambda q, k, v: attend(q, k, v, scale=0.35, enable_gqa=True), []),
    "mask": (lambda q, k, v: attend(q, k, v, q[0, 0] > -1, enable_gqa=True), []),
    "fewer queries": (
        lambda q, k, v: attend(q[:, :, :4], k, v, is_causal=True, enable_gqa=True),
        [],
    ),
}


@table(PROMPTS)
@pytest.mark.usefixtures("_too_large_to_confirm")
def test_attention_over_a_prompt(code, wanted):
    backend = rewritten(code, *(torch.randn(2, heads, WIDTH, WIDTH) for heads in (4, 2, 2)))
    assert [each.kv_heads for each in backend.workloads] == wanted
    assert backend.calls == len(wanted)


@pytest.mark.parametrize(("seq", "served"), [(2048, False), (8192, True)])
def test_only_long_attention_repays_the_copies_to_its_layout(seq, served):
    def code(q, k, v):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return attend(q.cos(), k.cos(), v, is_causal=True, enable_gqa=True)

    def backend(module, _):
        found.extend(sites.find_sites(module))
        return module.forward

    found, like = [], {"dtype": torch.bfloat16, "device": "meta"}
    torch._dynamo.reset()
    torch.compile(code, backend=backend)(*(torch.empty(1, seq, n, 64, **like) for n in (32, 8, 8)))
    assert [not site.left for site in found] == [served]


def half(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def backwards(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def step(of_q=half, of_k=half, eps=(), spread=in_groups, masked=lambda m: m, late=0, peek=False):
    def code(q, k, v, caches, position, mask, cos, sin, g):
        keys, values = caches[0], caches[1]
        if eps:
            q, k = rms(q, g, eps[0]), rms(k, g, eps[1])
        q, k = of_q(q, cos, sin), of_k(k, cos, sin)
        keys[:, :, position] = k
        values[:, :, position + late if late else position] = v
        seen = keys.sum() if peek else None
        return attend(q, spread(keys), spread(values), masked(mask), scale=0.2), seen

    return code


STEPS = {
    "half": (step(), ["attention_step"]),
    "interleaved": (step(interleaved, interleaved), ["attention_step interleaved"]),
    "two styles": (step(half, interleaved), ["attention_step none"]),
    "backwards": (step(backwards, backwards), ["attention_step none"]),
    "norms": (step(eps=(1e-3, 1e-3)), ["attention_step rms"]),
    "two eps": (step(eps=(1e-3, 1e-2)), ["attention_step"]),
    "heads in turn": (step(spread=in_turn), []),
    "added mask": (step(masked=lambda mask: mask.float()), []),
    "mask by head": (step(masked=lambda mask: torch.stack([mask, ~mask] * 2, 1)[:, :, 0]), []),
    "two positions": (step(late=1), []),
    "cache read midway": (step(peek=True), []),
}


@table(STEPS)
@pytest.mark.usefixtures("_too_large_to_confirm")
def test_a_step_of_attention(code, wanted):
    new = [torch.randn(2, heads, 1, WIDTH) for heads in (4, 2, 2)]
    mask = (torch.arange(6) > torch.tensor([[0], [2]]))[:, None, None]
    rest = [*torch.randn(2, 2, 1, 1, WIDTH // 2), torch.randn(WIDTH)]
    backend = rewritten(code, *new, torch.randn(2, 2, 2, 6, WIDTH), torch.tensor([-2]), mask, *rest)
    assert (backend.served, backend.calls) == (wanted, len(wanted))


def test_the_numbers_refute_a_pattern_that_is_mistaken(monkeypatch):
    monkeypatch.setattr(rows.stages, "activation", lambda end, x: "silu")
    assert layer(lambda x, w, u, g: (x @ w.T).tanh(), 1).served == [LINEAR]


@pytest.mark.parametrize("shared", [False, True])
def test_an_operands_cast_is_a_sites_own_unless_others_read_it(shared):
    """The profile puts down all that a site does not own to what no task covers."""

    def code(x, w, u, g):
        wide = x.double()
        return rms(wide, g).float() @ w.T, wide if shared else None

    (site,) = layer(code, 1).sites
    assert site.workload.norm == "rms"
    assert ("double" in [node.target for node in site.nodes]) != shared


def test_what_has_gradients_is_left():
    def backend(module, _):
        found.append(len(sites.find_sites(module)))
        return module.forward

    found, linear = [], torch.nn.Linear(WIDTH, WIDTH)
    torch._dynamo.reset()
    for learning in (True, False):
        with torch.set_grad_enabled(learning):
            torch.compile(lambda x: linear(x), backend=backend)(torch.randn(2, WIDTH))
    assert found == [0, 1]


def test_a_fault_in_reading_one_node_costs_only_that_node(monkeypatch):
    def matches(end):
        raise KeyError("planted")

    def backend(module, _):
        with pytest.warns(sites.NotUnderstood, match="a call of cos is left as it is .KeyError"):
            found.extend(site.workload.name for site in sites.find_sites(module))
        return module.forward

    monkeypatch.setattr(rows, "matches", matches)
    found = []
    torch._dynamo.reset()
    torch.compile(lambda x: (x @ x.T).cos(), backend=backend)(torch.randn(2, WIDTH))
    assert found == [LINEAR]
