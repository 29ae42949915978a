"""Tiny GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

from autoresearch.tasks.quant_formats import GGUF

LLAMA = {
    "token_embd.weight": ("Q8_0", 96, 256),
    "output_norm.weight": ("F32", 256),
    **{f"blk.{layer}.ffn_up.weight": ("Q4_K", 64, 256) for layer in range(4)},
    "blk.0.ffn_down.weight": ("Q4_0", 8, 256),
}


def stored(kind, shape, rng):
    """Random bytes, with sane scales where the format is one of ours."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    for start in GGUF[kind.name.lower()].halves if kind.name.lower() in GGUF else ():
        scales = rng.uniform(1e-4, 1e-3, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., start : start + 2] = scales.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write(path, tensors=LLAMA, *, numbers=(), words=("a", "b"), seed=0, alignment=None, **options):
    """Each tensor is a type's name and a shape. Returns `path`."""
    writer, rng = gguf.GGUFWriter(path, "llama", **options), np.random.default_rng(seed)
    writer.add_token_list(list(words))
    writer.add_token_scores([0.5] * len(words))
    if alignment:
        writer.add_custom_alignment(alignment)
    for key in numbers:
        writer.add_uint32(f"llama.{key}", numbers[key])
    for name, (kind, *shape) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, stored(kind, shape, rng), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
