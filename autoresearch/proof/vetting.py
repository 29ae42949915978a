"""One phase of a model: which of its kernels are right in it, really run, and make it faster.

Each new set of kernels costs a compilation, so sets are tried in the order of what they may tell:
`establish` does what a sound result needs, and the methods that take a deadline refine it.
"""

import contextlib
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import TypeAlias

from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.statistics import FEWEST_PAIRS, speedup
from autoresearch.model.adapter import EAGER
from autoresearch.model.record import Check, Error, Fate, PhaseProof, Placement
from autoresearch.proof import accuracy
from autoresearch.proof.resident import Choice
from autoresearch.proof.stage import Stage, gist
from autoresearch.search.progress import Observer
from autoresearch.task import Task
from autoresearch.text import counted
from autoresearch.trial import Measurement, Peer, Speedup, Status

Kernels: TypeAlias = tuple[Task, ...]

# Inside a model a kernel may gain from its neighbours, but not this much.
_HOPELESS = 0.75
_ROUNDS, RACE_S = 40, 4.0


class _RivalFailed(Exception):
    def __init__(self, name: str, failure: Rejection) -> None:
        self.name, self.failure = name, failure


class Vetting:
    def __init__(
        self,
        stage: Stage,
        name: str,
        tokens: int,
        placements: Mapping[Task, Placement],
        alone: Mapping[Task, Measurement] | None,
        settled: Choice,
        observer: Observer,
    ) -> None:
        """`alone` has each kernel's own timing, and is None without the device.

        `settled` is what earlier phases keep.
        """
        self.proof = PhaseProof(name, tokens, list(placements.values()))
        self._stage, self._phase, self._placements = stage, name, placements
        self._alone, self._settled, self._observer = alone, settled, observer
        self._own_errors: dict[int | None, Error] = {}
        self._complaints: dict[tuple[Kernels, int | None, bool], str | None] = {}
        self._checks: dict[tuple[Kernels, int | None], Check] = {}
        self._rivals = [EAGER]
        self._waiting: list[str] = []
        self._other_prompt: int | None = None
        self._build_s = 0.0

    @property
    def choice(self) -> Choice:
        return self._choice(self._kept)

    def establish(self, other_prompt: int | None) -> None:
        """While the model does not beat its rival, what may mend that is tried however late."""
        alone = self._alone or {}
        for each in self._kept:
            if (own := alone.get(each)) and own.speedup.high < _HOPELESS:
                slow = f"by itself it has {own.speedup.ratio:.2f}× the speed of {own.baseline}"
                self._drop([each], Fate.NO_GAIN, slow)
        self._make_right(None)
        if not self._is_timed:
            return
        with self._timing():
            self._waiting = self._stage.rivals(self._phase)
            while self._waiting and len(self._rivals) == 1:
                self._rivals += filter(self._builds, [self._waiting.pop(0)])
            doubtful = tuple(k for k in self._kept if alone[k].speedup.verdict != "faster")
            for group in dict.fromkeys(filter(None, [doubtful, self._kept])):
                if speedup(*self._race([self.choice, self._rivals[-1]])).verdict == "faster":
                    break
                self._try_without(tuple(each for each in group if each in self._kept))
        if other_prompt and self._kept:
            self._other_prompt = other_prompt
            self._make_right(other_prompt, quick=True)

    def compile_other_length(self, deadline: float) -> None:
        """That is another build, which serves most real prompts."""
        wanted = self._other_prompt and self._kept
        if wanted and self._has_time_for("the compiled model at another length", deadline):
            self._make_right(self._other_prompt)

    def add_rivals(self, deadline: float) -> None:
        for name in self._waiting:
            if self._has_time_for(f"the rival {name}", deadline) and self._builds(name):
                self._rivals.append(name)

    def try_without_each(self, deadline: float) -> None:
        """The least promising first."""
        if not (self._is_timed and (alone := self._alone)):
            return

        def saving(each: Task) -> float:
            return self._placements[each].calls * (alone[each].baseline_us - alone[each].time_us)

        with self._timing():
            for each in sorted(self._kept, key=saving):
                untried = self._placements[each].gain is None
                if untried and self._has_time_for(f"the model without {each.label}", deadline):
                    self._try_without((each,))

    def conclude(self) -> None:
        self._make_right(None)
        while self._is_timed and self.proof.time_us is None:
            with self._timing():
                self._measure()
        kept = {each.label for each in self._kept}
        for check in self.proof.checks:  # That at another length may have had more kernels.
            for label in check.calls.keys() - kept:
                del check.calls[label]

    @property
    def _is_timed(self) -> bool:
        return self._alone is not None and not self.proof.failure

    @property
    def _kept(self) -> Kernels:
        return tuple(each for each, place in self._placements.items() if place.fate is Fate.KEPT)

    def _choice(self, kernels: Kernels) -> Choice:
        return self._settled | {(self._phase, each) for each in kernels}

    def _drop(self, kernels: Sequence[Task], fate: Fate, reason: str) -> None:
        for each in kernels:
            self._placements[each].fate, self._placements[each].reason = fate, reason
            self._observer.note(f"{self._phase}: {each.label} is dropped: {reason}")

    def _has_time_for(self, what: str, deadline: float) -> bool:
        if time.monotonic() + self._build_s + RACE_S < deadline:
            return True
        self.proof.skipped.append(what)
        return False

    def _make_right(self, prompt: int | None, *, quick: bool = False) -> None:
        """Drop kernels until the model passes, at `prompt` if given, and on its real path."""
        for length in dict.fromkeys([prompt, None]):
            while complaint := self._complaint(self._kept, length, quick=quick and bool(length)):
                if not self._kept:
                    self.proof.failure = complaint
                    return
                self._find_fault(length)
            others = [check for check in self.proof.checks if check.prompt != length]
            self.proof.checks = [self._checks[self._kept, length], *others]
        calls = self.proof.checks[0].calls
        unused = [each for each in self._kept if not calls.get(each.label)]
        for each in self._kept:
            self._placements[each].calls = calls.get(each.label, 0)
        if unused:
            self._stage.forget(self.choice, self._phase)
            self._drop(unused, Fate.UNUSED, "it never ran in the model")
            self._make_right(None)

    def _find_fault(self, prompt: int | None) -> None:
        """Drops at least one kernel. A fault that needs the compiler is sought with it."""
        suspects = self._kept
        self._stage.forget(self.choice, self._phase)
        quick = bool(self._complaint(suspects, prompt, quick=True))

        def sift(good: Kernels, rest: Kernels) -> Kernels:
            if not (complaint := self._complaint(good + rest, prompt, quick=quick)):
                return good + rest
            if len(rest) > 1:
                return sift(sift(good, rest[: len(rest) // 2]), rest[len(rest) // 2 :])
            where = f" on a prompt of {prompt} tokens" if prompt else ""
            self._drop(rest, Fate.WRONG, f"with it{where}, {complaint}")
            return good

        if complaint := self._complaint((), prompt, quick=quick):
            self._drop(suspects, Fate.UNUSED, f"even with no kernel, {complaint}")
        else:
            sift((), suspects)

    def _complaint(self, kernels: Kernels, prompt: int | None, *, quick: bool) -> str | None:
        if (key := (kernels, prompt, quick)) not in self._complaints:
            self._complaints[key] = self._examine(kernels, prompt, quick=quick)
        return self._complaints[key]

    def _examine(self, kernels: Kernels, prompt: int | None, *, quick: bool) -> str | None:
        own = self._own_error(prompt)
        count = counted(len(kernels), "kernel")
        self._observer.doing(f"{self._phase}: building and checking the model with {count}")
        start = time.monotonic()
        try:
            reading = self._stage.read(self._choice(kernels), self._phase, prompt, quick)
        except Rejection as failure:
            if failure.status is Status.TIMEOUT and not self._hangs(kernels, prompt, quick=quick):
                doing = f"be built and run in {self._phase} with {count}"
                raise self._stage.unusable(doing, failure) from None
            return f"the model fails: {gist(failure)}"
        if reading.error is None:
            return "the outputs are not finite, or have other shapes"
        if not quick:
            seconds = time.monotonic() - start
            self._build_s = max(self._build_s, seconds)
            self._observer.note(f"{self._phase}: built and ran with {count} in {seconds:.0f} s")
        if prompt or not quick:
            self._checks[kernels, prompt] = Check(prompt, reading.error, own, reading.calls)
        return accuracy.complaint(reading.error, own)

    def _hangs(self, kernels: Kernels, prompt: int | None, *, quick: bool) -> bool:
        """Whether a kernel may be why time ran out, and not the compiler or an interpreter."""
        if self._alone is None or not kernels:
            return False
        return quick or bool(self._complaint(kernels, prompt, quick=True))

    def _own_error(self, prompt: int | None) -> Error:
        if prompt not in self._own_errors:
            self._observer.doing(
                f"{self._phase}: loading the original, and running it at a higher precision"
            )
            try:
                error = self._stage.read(EAGER, self._phase, prompt, False).error
            except Rejection as failure:
                raise self._stage.unusable("be run at a higher precision", failure) from None
            if error is None:
                raise UsageError(
                    f"the original's own outputs are not finite in {self._phase}, so nothing can "
                    "be proved: give a new run= with model.dtype=bfloat16 or float32"
                )
            self._own_errors[prompt] = error
        return self._own_errors[prompt]

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        """A fault that shows only now and then cannot be traced to one kernel."""
        try:
            yield
        except _RivalFailed as rival:
            self._rivals.remove(rival.name)
            if not self._rivals:
                raise self._stage.unusable("be timed", rival.failure) from None
            self._warn_of(rival.name, rival.failure)
        except Rejection as failure:
            if failure.status is Status.OUT_OF_MEMORY or not self._kept:
                raise self._stage.unusable("be timed", failure) from None
            self._drop(self._kept, Fate.WRONG, f"the model failed while timed: {gist(failure)}")
            self._make_right(None)

    def _builds(self, rival: str) -> bool:
        self._observer.doing(f"{self._phase}: building {rival}")
        start = time.monotonic()
        try:
            self._stage.warm(rival, self._phase)
        except Rejection as failure:
            self._warn_of(rival, failure)
            return False
        self._observer.note(f"{self._phase}: built {rival} in {time.monotonic() - start:.0f} s")
        return True

    def _warn_of(self, rival: str, failure: Rejection) -> None:
        self._observer.warning(f"{rival} does not run in {self._phase}: {gist(failure)}")

    def _try_without(self, group: Kernels) -> None:
        """They stay only if the model is measurably slower without them."""
        rest = tuple(each for each in self._kept if each not in group)
        pair = [self.choice, self._choice(rest)]
        if self._complaint(rest, None, quick=False):
            return
        times = self._race(pair)
        if (gain := speedup(*times)).verdict == "tie" and gain.ratio > 1:
            times = [a + b for a, b in zip(times, self._race(pair), strict=True)]
            gain = speedup(*times)
        if len(group) == 1:
            self._placements[group[0]].gain = gain
        if gain.verdict != "faster":
            self._drop(group, Fate.NO_GAIN, _no_gain(len(group), gain))
        self._stage.forget(pair[gain.verdict == "faster"], self._phase)

    def _measure(self) -> None:
        """From fresh samples, which took no part in choosing the kernels."""
        own, *others = self._race([self.choice, *self._rivals])
        self.proof.time_us = median(own) * 1e6
        peers = [
            Peer(name, median(times) * 1e6, speedup(own, times))
            for name, times in zip(self._rivals, others, strict=True)
        ]
        self.proof.rivals = sorted(peers, key=lambda peer: peer.speedup.ratio)

    def _race(self, entrants: Sequence[str | Choice]) -> list[list[float]]:
        self._observer.doing(f"{self._phase}: timing the model")
        for entrant in entrants:
            self._sample(entrant)  # It may have to be built.
        times: list[list[float]] = [[] for _ in entrants]
        end = time.monotonic() + RACE_S
        for rounds in range(_ROUNDS):
            if rounds >= 2 * FEWEST_PAIRS and time.monotonic() > end:
                break
            for place in random.sample(range(len(entrants)), len(entrants)):
                times[place].append(self._sample(entrants[place]))
        return times

    def _sample(self, entrant: str | Choice) -> float:
        try:
            return self._stage.sample(entrant, self._phase)
        except Rejection as failure:
            if isinstance(entrant, str):
                raise _RivalFailed(entrant, failure) from None
            raise


def _no_gain(count: int, gain: Speedup) -> str:
    company = "it" if count == 1 else f"it and {count - 1} more"
    interval = f"{gain.low:.3f} to {gain.high:.3f}"
    return f"with {company} the model has {gain.ratio:.3f}× ({interval}) the speed without"
