"""Re-measure the speedups of finished runs, sharing no code with the tool that reported them.

Exits 1 if a run cannot be measured or its ratio is more than 3% from the reported one.
"""

import argparse
import gc
import importlib.util
import json
import math
import statistics
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

Op = Callable[..., torch.Tensor]
Inputs = tuple[Any, ...]

SECONDS = 2.0
TOLERANCE_PERCENT = 3.0
PASSES = 8  # Over the input sets in one graph, so that launching the graph is a negligible share.


def load_best(folder: Path) -> Op:
    spec = importlib.util.spec_from_file_location(f"best_{len(sys.modules)}", folder / "best.py")
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.run


def load_baseline(summary: dict[str, Any]) -> Op:
    task, name = summary["task"], summary["baseline"]["name"]

    def gemm(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        b = b.t() if linear else b
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)

    linear = (summary.get("options") or {}).get("layout") == "linear"
    eager: dict[tuple[str, str], Op] = {
        ("gemm", "cuBLAS"): gemm,
        ("softmax", "torch.softmax"): lambda x: torch.softmax(x, dim=-1),
        ("rmsnorm", "F.rms_norm"): lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    }
    if name == "torch.compile":
        torch.compiler.reset()  # Past its limit on recompiling, torch.compile falls back to eager.
        return torch.compile(next(op for key, op in eager.items() if key[0] == task), dynamic=False)
    if (task, name) == ("softmax", "Liger"):
        return importlib.import_module("liger_kernel.ops.softmax").LigerSoftmaxFunction.apply
    if (task, name) == ("rmsnorm", "Liger"):
        return importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction.apply
    return eager[task, name]


def make_inputs(summary: dict[str, Any]) -> Inputs:
    def normal(*axes: str) -> torch.Tensor:
        shape = [summary["sizes"][axis] for axis in axes]
        return torch.randn(shape, dtype=getattr(torch, summary["dtype"]), device="cuda")

    if summary["task"] == "gemm":
        options = summary.get("options") or {}
        b = normal("n", "k") if options.get("layout") == "linear" else normal("k", "n")
        return (normal("m", "k"), b, normal("n")) if options.get("bias") else (normal("m", "k"), b)
    x = normal("rows", "cols")
    return (x,) if summary["task"] == "softmax" else (x, normal("cols"), 1e-6)


def check_close(expected: torch.Tensor, got: torch.Tensor) -> None:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"got {got.shape} {got.dtype}, not {expected.shape} {expected.dtype}")
    error = float((got.float() - expected.float()).norm() / expected.float().norm())
    if not error < 0.02:  # Also catches NaN.
        raise ValueError(f"best.py's output is off the baseline's by {error:.1%} of its norm")


def capture(op: Op, sets: list[Inputs]) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # Compiling, tuning and workspaces must precede the capture.
        outputs = [op(*inputs) for inputs in sets]
    torch.cuda.synchronize()
    gc.collect()  # Collecting an earlier graph in the middle of a capture would invalidate it.
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(PASSES):
            for i, inputs in enumerate(sets):
                outputs[i] = op(*inputs)  # Kept for a whole pass, so the writes rotate too.
    return graph, outputs


def race(graphs: list[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
    """Median milliseconds a replay of each graph, in the order AB, BA, AB, ... with no idle gap."""
    order = [0, 1, 1, 0] * math.ceil(rounds / 2)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    graphs[1].replay()  # Untimed: lets the host run ahead of the device.
    events[0].record()
    for which, end in zip(order, events[1:], strict=True):
        graphs[which].replay()
        end.record()
    torch.cuda.synchronize()
    times: list[list[float]] = [[], []]
    for i, which in enumerate(order):
        times[which].append(events[i].elapsed_time(events[i + 1]))
    return [statistics.median(samples) for samples in times]


def check_run(folder: Path) -> bool:
    summary = json.loads((folder / "summary.json").read_text())
    baseline, best = load_baseline(summary), load_best(folder)
    torch.manual_seed(0)
    first = make_inputs(summary)
    check_close(baseline(*first), best(*first))

    set_bytes = sum(x.nbytes for x in first if isinstance(x, torch.Tensor))
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    sets = [first, *(make_inputs(summary) for _ in range(max(1, 4 * l2_bytes // set_bytes)))]
    (baseline_graph, expected), (best_graph, got) = capture(baseline, sets), capture(best, sets)
    got[-1].fill_(math.nan)  # Only a replay that does the work can restore it.
    graphs = [baseline_graph, best_graph]
    round_ms = sum(race(graphs, 10))  # Also the warm-up.
    medians = race(graphs, max(10, round(SECONDS * 1e3 / round_ms)))
    check_close(expected[-1], got[-1])

    baseline_us, best_us = (ms * 1e3 / (PASSES * len(sets)) for ms in medians)
    measured, reported = baseline_us / best_us, summary["best"]["speedup"]
    percent = 100 * (measured / reported - 1)
    agrees = abs(percent) <= TOLERANCE_PERCENT
    sizes = " ".join(f"{axis}={size}" for axis, size in summary["sizes"].items())
    print(
        f"{summary['task']} {sizes} {summary['dtype']}: "
        f"{summary['baseline']['name']} {baseline_us:.2f} us, best.py {best_us:.2f} us, "
        f"measured {measured:.3f}x, reported {reported:.3f}x, "
        f"difference {percent:+.1f}% {'ok' if agrees else 'DIFFERS'}",
        flush=True,
    )
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="RUN_DIR", nargs="+", type=Path)
    passed = True
    for folder in parser.parse_args().folders:
        try:
            passed &= check_run(folder)
        except Exception as error:
            traceback.print_exc()
            print(f"{folder}: FAILED, {error!r}", flush=True)
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
