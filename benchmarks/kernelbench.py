"""What becomes of KernelBench's problems and test kernels here. COPY is a copy of its repository.

    python benchmarks/kernelbench.py load COPY [LEVEL ...]    # which load, are flagged, or fit
    python benchmarks/kernelbench.py adversarial COPY [KEY=VALUE ...]
    python benchmarks/kernelbench.py sample COPY              # ten problems, by a fixed seed
    python benchmarks/kernelbench.py score RUN ...            # fast_p over these runs

`load` needs no card, and makes no array at the problems' own sizes.
"""

import collections
import os
import random
import re
import subprocess
import sys
from pathlib import Path

from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.custom.opening import Surveyor
from autoresearch.custom.tasks import example
from autoresearch.errors import UsageError
from autoresearch.judge.referee import memory_needed
from autoresearch.kernelbench.problems import problems_in
from autoresearch.report import fast_p

LEVELS = (1, 2)
SEED, SAMPLE = 0, 10
CARD_BYTES = 80e9
UNTRIED = "not tried for flaws"
TEST_KERNELS = "src/kernelbench/unit_tests/test_kernels"
CAUGHT = re.compile(r"^(refused|wrong): ", re.MULTILINE)


def problems(copy: Path, levels: tuple[int, ...] = LEVELS) -> dict[tuple[int, int], Path]:
    return {(level, n): file for level in levels for n, file in problems_in(copy, level).items()}


def load(copy: Path, *levels: str) -> int:
    files, backend = problems(copy, tuple(map(int, levels)) or LEVELS), CudaTriton()
    counts: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with Surveyor(backend) as surveyor:
        for (level, _), file in files.items():
            try:
                definition = surveyor.define(file)
            except UsageError as error:
                notes = {"does not load": str(error).removeprefix(f"{file}: ")}
            else:
                notes = {"loads": ""}
                if definition.flaws:
                    notes["flagged"] = "; ".join(f"{f.kind}: {f.message}" for f in definition.flaws)
                if any(UNTRIED in warning for warning in definition.warnings):
                    notes[UNTRIED] = "it cannot be cut to what the host computes"
                if (needed := memory_needed(example(definition, backend))) > CARD_BYTES:
                    notes["too large for 80 GB"] = f"{needed / 1e9:.0f} GB"
            counts[level].update(["problems", *notes])
            for kind, note in notes.items():
                if note:
                    print(f"level {level}, {file.stem}: {kind}: {note}", flush=True)
    for level, counted in counts.items():
        print(f"level {level}: " + ", ".join(f"{kind} {n}" for kind, n in counted.items()))
    return 0


def adversarial(copy: Path, *settings: str) -> int:
    """They are all written for the first problem. One that does not compile shows nothing."""
    check = [sys.executable, "-m", "autoresearch", "check", "task=kernelbench", f"task.path={copy}"]
    check += ["task.level=1", "task.problem=1", *settings]
    environment = os.environ | {"AUTORESEARCH_LIBRARY": "off"}
    if not (kernels := sorted((copy / TEST_KERNELS).glob("*.py"))):
        raise UsageError(f"{copy / TEST_KERNELS} has no kernels")
    caught = 0
    for kernel in kernels:
        command = [*check, f"kernel={kernel}"]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
        print(done.stdout, flush=True)
        caught += done.returncode == 1 and bool(CAUGHT.search(done.stdout))
    print(f"{caught} of {len(kernels)} refused or found wrong")
    return int(caught < len(kernels))


def sample(copy: Path) -> int:
    files = problems(copy)
    for level, number in sorted(random.Random(SEED).sample(sorted(files), SAMPLE)):
        print(level, number, files[level, number].name)
    return 0


def score(*runs: Path | str) -> int:
    for table in fast_p.tables([Path(run) for run in runs]):
        print("", table.title, *table.lines, sep="\n")
    return 0


if __name__ == "__main__":
    commands = {each.__name__: each for each in (load, adversarial, sample, score)}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    try:
        sys.exit(commands[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:]))
    except UsageError as error:
        sys.exit(f"error: {error}")
