"""Operations as users write them, each with subtle bugs that a kernel for it might have.

A kernel is played by the operation's own text, in float32 and rounded once at the end, as a fused
kernel computes. A bug is one replacement in that text.
"""

from dataclasses import dataclass, field

IMPORTS = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"
HEAD = f"""{IMPORTS}

def r(*shape):
    return torch.randn(shape, dtype=torch.float16)


"""


@dataclass(frozen=True)
class Case:
    operation: str
    examples: str
    bugs: dict[str, tuple[str, str]] = field(default_factory=dict)
    liberties: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Replacements that leave it right."""

    @property
    def source(self):
        return f"{HEAD}{self.operation}\n\n\ndef example_inputs():\n    return {self.examples}\n"


def function(arguments, *lines):
    return f"def operation({arguments}):\n" + "\n".join(f"    {line}" for line in lines)


def module(making, *lines):
    body = "\n".join(f"        {line}" for line in lines)
    return (
        "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        {making}\n        self.half()\n\n    def forward(self, x):\n{body}"
    )


CASES = {
    "gated_norm": Case(
        function(
            "x, gate, w, eps",
            "h = x.float()",
            "scale = torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)",
            "return (h * scale).to(x.dtype) * w * F.silu(gate)",
        ),
        "r(512, 2048), r(512, 2048), torch.ones(2048).half(), 1e-7",
        {
            "no eps": (" + eps", ""),
            "eps built in": (" + eps", " + 1e-7"),
            "no weight": (" * w ", " "),
            "scaled by 1.01": ("F.silu(gate)", "F.silu(gate) * 1.01"),
            "last column left out": (
                "h.square().mean(-1, keepdim=True)",
                "h[:, :-1].square().sum(-1, keepdim=True) / h.shape[1]",
            ),
            "squares in float16": ("h.square()", "h.half().square().float()"),
        },
        {"divides": ("h * scale", "h / (1 / scale)")},
    ),
    "softmax": Case(
        function("x, scale", "return torch.softmax(x * scale, -1)"),
        "r(256, 4096), 0.125",
        {
            "no maximum": (
                "torch.softmax(x * scale, -1)",
                "F.normalize((x * scale).exp(), 1, -1, 0)",
            ),
            "scaled by 1.02": ("-1)", "-1) * 1.02"),
            "scale built in": ("x * scale", "x * 0.125"),
            "last row unwritten": ("-1)", "-1).index_fill(0, torch.tensor(len(x) - 1), 0)"),
        },
        {
            "through the logarithm": (
                "torch.softmax(x * scale, -1)",
                "(x * scale).log_softmax(-1).exp()",
            )
        },
    ),
    "linear_gelu": Case(
        function("x, w, b", "return F.gelu(x @ w.T + b)"),
        "r(512, 4096), r(1024, 4096) / 64, torch.zeros(1024).half()",
        {
            "no bias": (" + b", ""),
            "sums in float16": (
                "x @ w.T",
                "sum((x[:, k, None] * w[:, k]).half() for k in range(x.shape[1])).float()",
            ),
            "operands in bfloat16": ("x @ w.T", "x.bfloat16().float() @ w.bfloat16().float().T"),
            "last term left out": ("x @ w.T", "x[:, :-1] @ w[:, :-1].T"),
            "quick gelu": ("F.gelu(x @ w.T + b)", "(h := x @ w.T + b) * torch.sigmoid(1.702 * h)"),
        },
        {"backwards": ("x @ w.T", "x.flip(1) @ w.flip(1).T")},
    ),
    "attention": Case(
        function(
            "q, k, v",
            "return F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        ),
        "r(2, 8, 256, 64), r(2, 8, 256, 64), r(2, 8, 256, 64)",
        {
            "not causal": ("is_causal=True", "is_causal=False"),
            "scale off by 2%": ("(q, k, v, is", "(q * 1.02, k, v, is"),
        },
        {
            "query scaled in float16": (
                "(q, k, v, is",
                "((q * 0.18).half().float() / 0.18, k, v, is",
            ),
            "weights in float16": (
                "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
                "((q @ k.mT * q.shape[-1] ** -0.5 "
                "+ torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1))"
                ".softmax(-1).half().float() @ v)",
            ),
        },
    ),
    "loss": Case(
        function(
            "logits, labels", "return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)"
        ),
        "r(256, 1000), torch.randint(1000, (256,)).index_fill(0, torch.arange(0, 256, 7), -100)",
        {
            "no smoothing": ("0.1", "0.0"),
            "mean over all rows": ("0.1)", "0.1, reduction='none').mean()"),
            "labels off by one": ("logits.float()", "logits.roll(1, 1)"),
        },
    ),
    "embedding_bag": Case(
        function("table, ids, weights", "return (table[ids] * weights[..., None]).sum(1)"),
        "r(5000, 64), torch.randint(5000, (128, 20), dtype=torch.int32), r(128, 20)",
        {
            "last row of the table missed": ("table[ids]", "table[ids.clamp(max=len(table) - 2)]"),
            "first row taken for padding": ("weights[...", "(weights * (ids > 0))[..."),
            "last one left out": (").sum(1)", ")[:, :-1].sum(1)"),
        },
    ),
    "router": Case(
        function(
            "logits, k",
            "weights, experts = logits.float().softmax(-1).topk(k)",
            "return weights / weights.sum(-1, keepdim=True), experts",
        ),
        "r(1024, 64), 4",
        {
            "not normalised": (" / weights.sum(-1, keepdim=True)", ""),
            "experts reversed": ("True), experts", "True), experts.flip(-1)"),
            "last expert never chosen": (
                "logits.float()",
                "F.pad(logits.float()[:, :-1], (0, 1), value=-1e30)",
            ),
        },
        {
            "chooses first": (
                "logits.float().softmax(-1).topk(k)",
                "logits.topk(k); weights = weights.softmax(-1)",
            )
        },
    ),
    "tied_zeros": Case(
        function("x", "return x.relu().topk(3)"),
        "r(256, 32)",
        {"no relu": (".relu()", ""), "the smallest": ("topk(3)", "topk(3, largest=False)")},
        {"other zeros": ("x.relu().topk(3)", "x.topk(3)[0].relu(), x.topk(3)[1]")},
    ),
    "quantise": Case(
        function(
            "x",
            "scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127",
            "return (x.float() / scale).round().to(torch.int8), scale",
        ),
        "r(512, 1024)",
        {"truncates": (".round()", ""), "no abs": (".abs()", ""), "126": ("127", "126")},
        {"multiplies": ("x.float() / scale", "x.float() * (1 / scale)")},
    ),
    "fake_quantise": Case(
        function("x, scale", "return (x / scale).round().clamp(-8, 7) * scale"),
        "r(512, 1024), torch.rand(512, 1).half() / 4 + 0.25",
        {"floors": (".round()", ".floor()"), "symmetric": ("-8", "-7")},
    ),
    "masked_mean": Case(
        function(
            "x, mask",
            "return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)",
        ),
        "r(32, 128, 256), torch.rand(32, 128) < 0.8",
        {
            "counts all": ("mask.sum(1", "(mask | True).sum(1"),
            "no clamp": (".clamp(min=1)", ""),
        },
    ),
    "cumsum": Case(
        function("x", "return x.float().cumsum(-1).to(x.dtype)"),
        "r(64, 8192)",
        {
            "exclusive": (".cumsum(-1)", ".cumsum(-1).sub(x)"),
            "no carry between tiles": (
                "x.float().cumsum(-1)",
                "torch.cat([t.cumsum(-1) for t in x.split(512, -1)], -1)",
            ),
        },
    ),
    "positive_domain": Case(
        function("p, q", "return (p * (p.log() - q.log())).sum(-1)"),
        "(torch.rand(256, 512) + 0.05).half(), (torch.rand(256, 512) + 0.05).half()",
        {
            "base 2": ("p.log() - q.log()", "p.log2() - q.log2()"),
            "scaled by 1.02": (".sum(-1)", ".sum(-1) * 1.02"),
        },
        {"one logarithm": ("p.log() - q.log()", "(p / q).log()")},
    ),
    "rope": Case(
        function(
            "x, cos, sin",
            "a, b = x.chunk(2, -1)",
            "return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)",
        ),
        "r(4, 8, 128, 64), r(128, 32).cos(), r(128, 32).sin()",
        {
            "sign": ("cos + a", "cos - a"),
            "interleaved": ("x.chunk(2, -1)", "x[..., ::2], x[..., 1::2]"),
        },
    ),
    "threshold": Case(
        function("x, y", "h = x * y + x", "return torch.where(h > 0.5, h, -y), (h > 0).sum(-1)"),
        "r(256, 512), r(256, 512)",
        {
            "at 0.52": ("0.5,", "0.52,"),
            "sign": ("-y", "y"),
            "counts one more": (".sum(-1)", ".sum(-1) + 1"),
        },
    ),
    "conv_block": Case(
        module(
            "self.conv, self.norm = nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32)",
            "return F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)",
        ),
        "r(8, 16, 32, 32)",
        {
            "edges repeated": ("padding=1", "padding=1, padding_mode='replicate'"),
            "other groups": ("GroupNorm(4", "GroupNorm(2"),
            "no shift": (
                "self.norm(self.conv(x))",
                "self.norm(self.conv(x)) - self.norm.bias[:, None, None]",
            ),
        },
    ),
    "mlp": Case(
        module(
            "self.norm = nn.LayerNorm(256); "
            "self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)",
            "return x + self.down(F.silu(self.up(self.norm(x))))",
        ),
        "r(4, 64, 256)",
        {
            "no last bias": ("x + self.down", "x - self.down.bias + self.down"),
            "branch scaled by 1.05": ("x + self.down", "x + 1.05 * self.down"),
            "other eps": ("LayerNorm(256)", "LayerNorm(256, 1e-6)"),
        },
    ),
    "batch_norm": Case(
        module("self.norm = nn.BatchNorm1d(64)", "return torch.tanh(self.norm(x))"),
        "r(128, 64)",
        {
            "unbiased": (
                "self.norm(x)",
                "(x - x.mean(0)) * (x.var(0) + 1e-5).rsqrt() * self.norm.weight + self.norm.bias",
            ),
        },
    ),
}
