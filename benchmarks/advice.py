"""Measures the figures in a backend's guide.md: shipped kernels, with one thing changed at a time.

    PYTHONPATH=. python benchmarks/advice.py cuda_triton|cpu_c

Each line is the median speed over the baseline, from the timing that the search gives its leaders.
"""

import sys
from dataclasses import dataclass, field

from autoresearch.cli import config
from autoresearch.errors import Rejection
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.lease import lease
from autoresearch.kernel import Candidate, Kernel
from autoresearch.report import wording
from autoresearch.settings import JudgeSettings
from autoresearch.trial import Params, Status


@dataclass(frozen=True)
class Variant:
    file: str
    params: Params = field(default_factory=dict)
    edit: tuple[str, str] = ("", "")


TILED, TMA = "kernels/gemm/tiled.py", "kernels/gemm/persistent_tma.py"
RESIDENT, STREAMING = "kernels/softmax/resident.py", "kernels/softmax/streaming.py"
PACKED, SOFTMAX = "kernels/gemm/packed.py", "kernels/softmax/vectorised.py"
WIDE = {"block_n": 256, "block_k": 64}
THIN = {"block_m": 16, "block_n": 32, "block_k": 128, "warps": 4, "stages": 5}
EXPERIMENTS: dict[str, list[tuple[str, dict[str, object], list[Variant]]]] = {
    "cuda_triton": [
        (
            "gemm",
            {},
            [
                Variant("specimens/gemm.py"),
                Variant(TILED),
                Variant(TILED, WIDE),
                *(Variant(TILED, WIDE | change) for change in ({"stages": 1}, {"stages": 2})),
                *(Variant(TILED, WIDE | change) for change in ({"warps": 4}, {"group": 1})),
                Variant(TILED, WIDE, ("if not WHOLE_K", "if True")),
                Variant(TMA),
                Variant(TMA, edit=(", flatten=True", "")),
                Variant(TMA, edit=("min(tiles, processors(a.device))", "tiles")),
                Variant(TMA, {"halves": False}),
                Variant(TMA, {"block_n": 128, "stages": 5}),
            ],
        ),
        (
            "gemm",
            {"m": 16},
            [
                Variant(TILED, WIDE),
                Variant(TILED, THIN),
                Variant("kernels/gemm/split_k.py", {"block_m": 16, "block_k": 128}),
            ],
        ),
        (
            "softmax",
            {},
            [
                *(Variant(RESIDENT, {"per_thread": count}) for count in (4, 16, 32, 128)),
                *(Variant(STREAMING, {"block": size, "warps": 4}) for size in (256, 2048)),
            ],
        ),
        (
            "softmax",
            {"rows": 131072, "cols": 128},
            [Variant(RESIDENT, {"elements": count}) for count in (128, 2048)],
        ),
    ],
    "cpu_c": [
        (
            "gemm",
            {},
            [
                Variant("specimens/gemm.py"),
                Variant(PACKED),
                *(Variant(PACKED, {"rows": r, "vectors": v}) for r, v in ((2, 2), (4, 3), (8, 3))),
                *(Variant(PACKED, {"depth": depth}) for depth in (16, 1024)),
                Variant(PACKED, {"unroll": 1}),
            ],
        ),
        (
            "softmax",
            {},
            [
                Variant(SOFTMAX),
                Variant(SOFTMAX, {"lanes": 1}),
                Variant(SOFTMAX, edit=("= exponential(", "= __builtin_expf(")),
                Variant(SOFTMAX, edit=('#pragma GCC optimize("no-trapping-math")', "")),
            ],
        ),
    ],
}


def main(name: str) -> None:
    backend = config.backends()[name]
    with lease(backend, print), Lab(backend, config.typed("judge", {}, JudgeSettings)) as lab:
        examiner = Examiner(lab)
        for task, sizes, variants in EXPERIMENTS[name]:
            workload = config.default_task(task, name, **sizes)
            candidates = []
            for variant in variants:
                source = (backend.folder / variant.file).read_text()
                assert variant.edit[0] in source
                kernel = Kernel.parse(variant.file, source.replace(*variant.edit))
                candidates.append(Candidate(kernel, kernel.defaults | variant.params))
            builds = [lab.build(candidate, workload) for candidate in candidates]
            print(f"{workload.label} on {lab.device.name}, over {examiner.baseline(workload).name}")
            for variant, candidate, build in zip(variants, candidates, builds, strict=True):
                outcome = examiner.quick(candidate, workload, build)
                try:
                    if outcome.status is not Status.OK:
                        raise Rejection(outcome.status, outcome.message)
                    result = f"{examiner.retime(candidate, workload):.3f}×"
                except Rejection as failure:
                    result = f"{failure.status}: {failure.message}"
                edit = " -> ".join(map(repr, variant.edit)) if variant.edit[0] else ""
                print(f"  {result} {variant.file} {wording.settings(variant.params)} {edit}")
                print(f"         {wording.resources(outcome.resources)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
