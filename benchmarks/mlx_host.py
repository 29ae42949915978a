"""Measures what Python spends on a decode step of an mlx-lm model, with and without kernels.

    PYTHONPATH=. python benchmarks/mlx_host.py

The step's graph is built and never evaluated, so this needs no GPU and says nothing of one.
"""

import collections
import io
import json
import re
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
VIEWS = {"Reshape", "Transpose", "Broadcast", "Squeeze", "ExpandDims", "Slice", "Flatten"}
FAST = ("rms_norm", "rope", "scaled_dot_product_attention")
STEPS = 200


def twin_of(model: Any, scenario: Scenario) -> Any:
    """With the first shipped kernel that serves each workload, launched as on a Mac."""
    backend = MetalMlx()
    device = backend.describe()
    models = MlxModels(backend, Gpu(mx.fast.metal_kernel, 0, clock=None), 1 << 40)
    sites = [site.workload for site in models.adapter(scenario).survey(Path()).phases[0].sites]
    mx.enable_compile()
    core = Overlay(mx, metal=Overlay(mx.metal, is_available=lambda: True))
    pieces = {}
    for workload in sites:
        for kernel in catalogue.shipped_kernels(backend, workload.name):
            if kernel.built_in.items() <= workload.options.items():
                exported = standalone(Candidate(kernel, kernel.defaults), workload, backend, device)
                imports = {"mlx": SimpleNamespace(core=core)}
                pieces[workload] = Piece(workload, exported.kernel, device, imports)
    models = MlxModels(backend, Gpu(mx.fast.metal_kernel, 0), 0)
    return models.patch(model, Kit({DECODE: sites}, pieces), scenario)


def measure(model: Any) -> str:
    cache, token, times = make_prompt_cache(model), mx.array([[0]]), []
    model(token, cache=cache)
    filled = [(mx.zeros_like(each.keys), mx.zeros_like(each.values), 1) for each in cache]
    mx.eval([state[:2] for state in filled])
    for _ in range(STEPS):
        for each, (keys, values, offset) in zip(cache, filled, strict=True):
            each.state = keys[:], values[:], offset
        logits = None  # Freeing the last graph is the evaluation's work.
        start = time.thread_time()
        logits = model(token, cache=cache)
        times.append(time.thread_time() - start)
    return f"{min(times) * 1e3:.2f} ms, {launches(logits, model)} operations that are not views"


def launches(logits: mx.array, model: Any) -> int:
    def operations(*arrays: Any) -> collections.Counter[str]:
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays)
        found = re.findall(r'label ="(\w+)"', graph.getvalue())
        return collections.Counter(name for name in found if name not in VIEWS)

    return (operations(logits) - operations(model.parameters())).total()


def as_on_a_mac(work: Callable[[], None]) -> None:
    """Without Metal, MLX accepts a kernel's call only while it exports a function.

    It also spells each function of `mx.fast` out in many operations, where a Mac has one.
    """
    one = dict.fromkeys(FAST, lambda x, *_, **__: -x)
    with mock.patch.multiple(mx.fast, **one):
        mx.export_function(lambda _: None, lambda x: work() or x, mx.array(0))


def main() -> None:
    for name, more in {
        "float16": {},
        "4 bits": {"quantization": {"bits": 4, "group_size": 64}},
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA_1B | more))
            scenario = Scenario(folder, prompt=16, phases=[DECODE], random_weights=True)
            model = pretrained.load(scenario).eval()
            for kind, each in {"original": model, "patched": twin_of(model, scenario)}.items():
                as_on_a_mac(lambda: print(f"{name}, {kind}: {measure(each)}"))  # noqa: B023


if __name__ == "__main__":
    main()
