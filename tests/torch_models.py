"""Tiny PyTorch models, kits for them, and a stand-in for CUDA graphs."""

import contextlib
import json

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import ARCHITECTURES, CudaTriton
from autoresearch.backends.cuda_triton.device import describe_absent
from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import Scenario

torch.set_num_threads(1)  # Tests share cores, and idle threads spin.

BACKEND, HOST = CudaTriton(), torch.device("cpu")
ABSENT = describe_absent("sm90", ARCHITECTURES["sm90"])
LLAMA = {
    "model_type": "llama",
    "vocab_size": 600,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def scenario(folder, config=LLAMA, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    usual = {"prompt": 20, "generate": 8, "dtype": "float32", "random_weights": True}
    return Scenario(str(folder), **usual | keys)


def library_kit(survey):
    """Each site's framework baseline stands for its kernel."""
    sites = {phase.name: [site.workload for site in phase.sites] for phase in survey.phases}
    workloads = {workload for each in sites.values() for workload in each}
    return Kit(
        sites, {w: Piece(w, catalogue.baselines(BACKEND, w)[0], ABSENT, {}) for w in workloads}
    )


class Tape(TorchDispatchMode):
    """As a CUDA graph: it records operations on fixed memory, and a replay runs no other Python."""

    def __init__(self):
        super().__init__()
        self.steps, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = func(*args, **kwargs or {})
        self.steps.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.steps:
            fresh = pytree.tree_leaves(func(*args, **kwargs))
            for old, new in zip(pytree.tree_leaves(result), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def capturing(tape, **_):
    with tape:
        yield
    for tensor, before in reversed(tape.undo):
        tensor.copy_(before)


def tape_for_graphs(monkeypatch):
    """Eager work on the host is then captured as it would be on a card."""
    from autoresearch.backends.cuda_triton.model import replay

    begin = replay.Replayed.__init__
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(replay, "_aside", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(replay, "watching_for_waits", lambda work: (work(), False))
    monkeypatch.setattr(
        replay.Replayed,
        "__init__",
        lambda self, work, _, *rest, **keys: begin(self, work, torch.device("cuda"), *rest, **keys),
    )
