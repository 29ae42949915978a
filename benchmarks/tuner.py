"""The real tuner against random search, on the timings that `spaces.py` has recorded.

    python benchmarks/tuner.py 'seed=range(20)'
    python benchmarks/tuner.py 'seed=range(20)' search.exploration=0.5,1.5,3 recordings=mine

A Hydra sweep: each job replays every recording, and a table ends the sweep. It counts
trials until one is within 2% of the best. The tuner sees only the noisy quick timings, as late as
the compile pool would deliver them, and the longer timings alone say what is within 2%. Each seed
shuffles the kernels and their choices, so that well-chosen defaults are no help.
"""

import collections
import dataclasses
import functools
import json
import math
import os
import random
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from spaces import CONTENDING, Key, Recording, product

from autoresearch.cli import config
from autoresearch.cli.job import new_folder
from autoresearch.cli.launch import VERSION_BASE
from autoresearch.errors import UsageError
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.tuner import QUEUED, Tuner, configurations
from autoresearch.settings import SearchSettings
from autoresearch.trial import Outcome, Params, Status

TARGET = 0.5
_COMPILERS = 12
_RESULTS = "results.json"


@dataclass(frozen=True)
class Result:
    settings: str
    workload: str
    configurations: int
    good: int
    trials: int | None
    """The tuner's. None if it gave up first."""
    random: float
    by_kernel: float


def good_ones(recording: Recording, within: float) -> set[Key]:
    speedups = recording.speedups()
    bar = (1 - within) * max(speedups.values())
    return {key for key, speedup in speedups.items() if speedup >= bar}


def random_trials(configurations: int, good: int) -> float:
    """The exact mean, without replacement: the good ones cut the rest into `good + 1` stretches."""
    return (configurations + 1) / (good + 1)


def by_kernel_trials(recording: Recording, good: set[Key], chance: random.Random) -> float:
    """Random search that takes the kernels in turn, which gains where the best has few choices."""

    def once() -> int:
        turns = [
            (turn + chance.random(), (kernel, place) in good)
            for kernel, space in enumerate(recording.header.kernels)
            for turn, place in enumerate(chance.sample(space.supported, len(space.supported)))
        ]
        first = min(turn for turn, is_good in turns if is_good)
        return sum(turn <= first for turn, _ in turns)

    return statistics.fmean(once() for _ in range(50))


def tuner_trials(
    recording: Recording, good: set[Key], settings: SearchSettings, seed: int
) -> int | None:
    chance, tuner = random.Random(seed), Tuner(settings)
    keys: dict[tuple[str, str], Key] = {}
    spaces = list(enumerate(recording.header.kernels))
    for number, space in chance.sample(spaces, len(spaces)):
        shuffled = {name: chance.sample(each, len(each)) for name, each in space.choices.items()}
        kernel = Kernel.parse(space.name, f"SPACE = {shuffled}\ndef run(): ...  # {number}")
        listed = product(space.choices)
        keys |= {_name(kernel, listed[place]): (number, place) for place in space.supported}
        tuner.add(kernel, [p for p in configurations(kernel, seed) if _name(kernel, p) in keys])
    building: collections.deque[Candidate] = collections.deque()
    for trials in range(1, len(keys) + 1):
        while len(building) < (settings.compilers or _COMPILERS) + QUEUED and (new := tuner.ask()):
            building.append(new)
        if not building:
            break
        candidate = building.popleft()
        if (key := keys[_name(candidate.kernel, candidate.params)]) in good:
            return trials
        seen = recording.quick[key]
        outcome = Outcome(seen) if isinstance(seen, Status) else Outcome(Status.OK, speedup=seen)
        tuner.tell(candidate.kernel.hash, candidate.params, outcome)
    return None


def _name(kernel: Kernel, params: Params) -> tuple[str, str]:
    return kernel.hash, repr(params)


@functools.cache
def recordings(folder: Path) -> list[Recording]:
    found = [Recording(path) for path in sorted(folder.glob("*.jsonl"))]
    if not found:
        raise UsageError(f"{folder} holds no recording: run spaces.py, or give recordings=DIR")
    for each in found:
        if not each.is_complete:
            raise UsageError(f"{each.path} is not complete: run spaces.py again")
        if not each.speedups():
            raise UsageError(f"no configuration in {each.path} works")
    return found


def replay(
    recording: Recording, settings: SearchSettings, seed: int, within: float, name: str
) -> Result:
    good, count, header = good_ones(recording, within), len(recording.quick), recording.header
    return Result(
        name,
        f"{header.workload} on {header.device}",
        count,
        len(good),
        tuner_trials(recording, good, settings, seed),
        random_trials(count, len(good)),
        by_kernel_trials(recording, good, random.Random(seed)),
    )


def spent(result: Result) -> int:
    """A tuner that gave up is charged the whole space."""
    return result.trials or result.configurations


def table(results: list[Result]) -> str:
    groups: dict[str, dict[str, list[Result]]] = collections.defaultdict(dict)
    for result in results:
        groups[result.settings].setdefault(result.workload, []).append(result)
    columns = "settings|workload|good|seeds|tuner: mean, median, most|random|by kernel|share|met"
    rows = [columns.split("|"), ["---"] * 9]
    for settings, workloads in groups.items():
        for workload, own in workloads.items():
            counts, first = list(map(spent, own)), own[0]
            mean, lost = statistics.fmean(counts), sum(each.trials is None for each in own)
            error = statistics.stdev(counts) / math.sqrt(len(own)) if own[1:] else math.nan
            tuner = f"{mean:.1f}, {statistics.median(counts):g}, {max(counts)}"
            rows.append(
                [
                    *(settings, workload, f"{first.good} of {first.configurations}", str(len(own))),
                    tuner + f"; gave up in {lost}" * bool(lost),
                    f"{first.random:.1f}",
                    f"{statistics.fmean(each.by_kernel for each in own):.1f}",
                    f"{mean / first.random:.2f} ± {error / first.random:.2f}",
                    "yes" if mean <= TARGET * first.random and not lost else "no",
                ]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def stored(folder: Path) -> list[Result]:
    """From the jobs' files, since a launcher may run them in other processes."""
    paths = sorted(folder.glob(f"*/{_RESULTS}"), key=lambda path: int(path.parent.name))
    return [Result(**each) for path in paths for each in json.loads(path.read_bytes())]


def job(values: DictConfig) -> float:
    """The objective is the geometric mean of the tuner's share of random search's trials."""
    hydra_config, settings = HydraConfig.get(), SearchSettings(**values.search)
    if not 0 <= values.within <= (1 - CONTENDING) / 2:
        raise UsageError(f"within={values.within} is not from 0 to {(1 - CONTENDING) / 2:.2f}")
    own = [word for word in hydra_config.overrides.task if word.startswith(("search.", "within"))]
    name = " ".join(own) or "the defaults"
    results = [
        replay(each, settings, values.seed, values.within, name)
        for each in recordings(Path(values.recordings))
    ]
    text = json.dumps(list(map(dataclasses.asdict, results)))
    Path(hydra_config.runtime.output_dir, _RESULTS).write_text(text)
    return statistics.geometric_mean(spent(each) / each.random for each in results)


if __name__ == "__main__":
    ConfigStore.instance().store("shipped", config.choices("search")["default"], group="search")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises what it would print.
    folder = new_folder("tuner")
    sys.argv = [sys.argv[0], "--multirun", *sys.argv[1:], f"hydra.sweep.dir={folder}"]
    try:
        hydra.main(".", "tuner", **VERSION_BASE)(job)()
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(table(stored(folder)))
