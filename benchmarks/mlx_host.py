"""Measures what Python spends on a decode step of an mlx-lm model, with and without kernels.

    PYTHONPATH=. python benchmarks/mlx_host.py

The step's graph is built and never evaluated, so this needs no GPU and says nothing of one.
"""

import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from autoresearch import catalogue
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.backends.metal_mlx.gpu import Gpu
from autoresearch.backends.metal_mlx.model import pretrained
from autoresearch.backends.metal_mlx.model.models import MlxModels
from autoresearch.backends.metal_mlx.model.overlay import Overlay
from autoresearch.export.best import standalone
from autoresearch.kernel import Candidate
from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import DECODE, Scenario

LLAMA_1B = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
}
FORMATS = {"float16": {}, "4 bits": {"quantization": {"bits": 4, "group_size": 64}}}
FAST = ("rms_norm", "rope", "scaled_dot_product_attention")
STEPS = 200


def twin_of(model: Any, scenario: Scenario) -> Any:
    """With the shipped kernel of each workload, launched as on a Mac."""
    backend = MetalMlx()
    device = backend.describe()
    models = MlxModels(backend, Gpu(mx.fast.metal_kernel, 0, clock=None), 1 << 40)
    sites = [site.workload for site in models.adapter(scenario).survey(Path()).phases[0].sites]
    mx.enable_compile()
    core = Overlay(mx, metal=Overlay(mx.metal, is_available=lambda: True))
    pieces = {}
    for workload in sites:
        (kernel,) = catalogue.in_format(catalogue.shipped_kernels(backend, workload.name), workload)
        exported = standalone(Candidate(kernel, kernel.defaults), workload, backend, device).kernel
        pieces[workload] = Piece(workload, exported, device, {"mlx": SimpleNamespace(core=core)})
    models = MlxModels(backend, Gpu(mx.fast.metal_kernel, 0), 0)
    return models.patch(model, Kit({DECODE: sites}, pieces), scenario)


def report(name: str, model: Any) -> None:
    cache, token, times = make_prompt_cache(model), mx.array([[0]]), []
    for _ in range(STEPS):
        for each in cache:
            each.state = None, None, 0
        model(token, cache=cache)  # It allocates the cache.
        start = time.thread_time()
        logits = model(token, cache=cache)
        times.append(time.thread_time() - start)
        del logits  # Freeing a graph is its evaluation's work.
    print(f"{name}: {min(times) * 1e3:.2f} ms")


def as_on_a_mac(work: Callable[[], object]) -> None:
    """Without Metal, MLX accepts a kernel's call only while it exports a function.

    It also spells each function of `mx.fast` out in many operations, where a Mac has one.
    """
    one = dict.fromkeys(FAST, lambda x, *_, **__: -x)
    with mock.patch.multiple(mx.fast, **one):
        mx.export_function(lambda _: None, lambda x: (work(), x)[1], mx.array(0))


def main() -> None:
    for name, more in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA_1B | more))
            scenario = Scenario(folder, prompt=16, phases=[DECODE], random_weights=True)
            model = pretrained.load(scenario).eval()
            for kind, each in {"original": model, "patched": twin_of(model, scenario)}.items():
                as_on_a_mac(functools.partial(report, f"{name}, {kind}", each))


if __name__ == "__main__":
    main()
