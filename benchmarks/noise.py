"""How often the judge calls noise a win, and how often it finds a gain of 2%. Needs a Hopper card.

    PYTHONPATH=. python benchmarks/noise.py [COMPARISONS]

Each comparison is the duel by which a search keeps or reverts a kernel, between two processes.
Half are on a GEMM and half on a softmax. The gain is planted by following the incumbent with a
delay, whose length is calibrated first. The challenger's process is replaced every five duels.
"""

import collections
import statistics
import sys

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli import config
from autoresearch.judge.contender import Contender
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.lease import lease
from autoresearch.kernel import Candidate, Kernel
from autoresearch.settings import JudgeSettings
from autoresearch.task import Task
from autoresearch.tasks.gemm import Gemm
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Speedup

GAIN = 1.02
DUELS_A_PROCESS = 5
SUBJECTS = {
    "persistent_tma.py": Gemm(m=4096, n=4096, k=4096, dtype="float16"),
    "resident.py": Softmax(rows=16384, cols=8192, dtype="float16"),
}
DELAY = """

@triton.jit(do_not_specialize=["steps"])
def delay(sink, steps):
    value = 1.0
    for _ in range(steps):
        value = value * 0.999 + 0.5
    tl.store(sink, value)


prompt = run


def run(*inputs, **params):
    result = prompt(*inputs, **params)
    delay[(1,)](torch.empty(1, device="cuda"), {steps}, num_warps=1)
    return result
"""


def delayed(plain: Candidate, workload: Task, steps: int) -> Candidate:
    kernel = Kernel.parse("delayed.py", plain.kernel.source + DELAY.format(steps=steps))
    return Candidate(kernel, plain.params | plain.kernel.option_keywords(workload))


def duels(
    examiner: Examiner, workload: Task, plain: Candidate, incumbents: list[Candidate]
) -> list[Speedup]:
    lab, results = examiner.lab, []
    examiner.baseline(workload)
    for first in range(0, len(incumbents), DUELS_A_PROCESS):
        worker = lab.crew.fresh_worker()
        challenger = Contender(lab, worker, plain)
        for incumbent in incumbents[first : first + DUELS_A_PROCESS]:
            result = examiner.duel(challenger, incumbent, lab.deal(workload))
            assert result is not None, "the incumbent failed"
            results.append(result)
        lab.discard(worker)
    return results


def main(comparisons: int) -> None:
    backend = CudaTriton()
    faster: collections.Counter[str] = collections.Counter()
    settings = config.typed("judge", {}, JudgeSettings)
    with lease(backend, print), Lab(backend, settings, compilers=1) as lab:
        examiner = Examiner(lab)
        print(lab.device.name, lab.device.versions)
        for name, workload in SUBJECTS.items():
            kernel = catalogue.load_kernel(
                backend.folder / "kernels" / workload.name / name, backend
            )
            plain = Candidate(kernel, kernel.defaults)
            probes = [delayed(plain, workload, steps) for steps in (100, 4100)]
            short, long = (
                statistics.mean(
                    result.ratio for result in duels(examiner, workload, plain, [probe] * 3)
                )
                for probe in probes
            )
            steps = max(1, round(100 + 4000 * (GAIN - short) / (long - short)))
            rivals = {"itself": plain, "planted": delayed(plain, workload, steps)}
            for label, incumbent in rivals.items():
                results = duels(examiner, workload, plain, [incumbent] * (comparisons // 2))
                verdicts = collections.Counter(result.verdict for result in results)
                ratios = sorted(result.ratio for result in results)
                faster[label] += verdicts["faster"]
                print(
                    f"{workload.label}, {label}: {dict(verdicts)}; ratios {ratios[0]:.4f} to "
                    f"{ratios[-1]:.4f}, median {statistics.median(ratios):.4f}",
                    flush=True,
                )
    for label, count in faster.items():
        print(f"{label}: called faster in {count} of {comparisons // 2 * 2}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
