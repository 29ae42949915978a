"""A model of your own, for `python -m autoresearch model model=examples/vision_block.py:build`.

The function returns the module and an example of its inputs, at the sizes to make fast.
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.before_mlp(x))))


def build(width=768, heads=12, depth=4, batch=8, patches=256):
    model = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))
    return model.half(), torch.randn(batch, patches, width).half()
