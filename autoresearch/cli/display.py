"""The terminal: a live panel when there is one, and plain lines when piped."""

import os
import threading
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Self

import rich.table
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from autoresearch.backend import Ceilings, Device
from autoresearch.judge.baseline import Baseline
from autoresearch.report import wording
from autoresearch.report.table import Table
from autoresearch.rewrite import Cost, Rewrite
from autoresearch.search.progress import Observer, Standing
from autoresearch.task import Task
from autoresearch.text import counted, printable
from autoresearch.trial import Status, Trial, Verdict

_PLAIN_INTERVAL_S = 10.0
_FAILURES_SHOWN = 3
# A silence this long is explained, and again each time that it has doubled.
_SILENCE_S, _TICK_S = 15.0, 1.0


def _hanging(text: str) -> str:
    """So that a line of a kernel's message cannot pass for one of ours."""
    return text.replace("\n", "\n    | ")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A run goes on when its reader leaves, since its results are in its folder."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display(Observer):
    def __init__(self, workloads: Sequence[Task] = (), *, to_stderr: bool = False) -> None:
        self._tags = wording.tags(workloads)
        self._console = _Console(highlight=False, soft_wrap=True, stderr=to_stderr)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=self._console, transient=True)
        self._next_plain = time.monotonic() + _PLAIN_INTERVAL_S
        self._leaders: dict[str, Trial] = {}
        self._failures = 0
        self._cost: Cost | None = None
        self._activity, self._since = "", time.monotonic()
        self._last_word, self._patience_s = self._since, _SILENCE_S
        self._closed = threading.Event()
        self._pulse = threading.Thread(target=self._keep_company, daemon=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        self._pulse.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed.set()
        self._pulse.join()
        self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        self._last_word, self._patience_s = time.monotonic(), _SILENCE_S
        self._print(text, style)

    def _print(self, text: str, style: str) -> None:
        encoding = self._console.encoding
        text = printable(text)
        if not encoding.startswith("utf"):
            text = text.replace("×", "x").replace("µ", "u").replace("→", "->")
        self._console.print(Text(text.encode(encoding, "replace").decode(encoding), style))

    def field(self, label: str, text: str) -> None:
        self.say(_hanging(f"  {label:<10} {text}"))

    def plan(self, heading: str, tables: Sequence[Table]) -> None:
        self.say(heading)
        self.tables(tables)
        self.say("")

    def tables(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self.say(f"\n{table.title}", "bold")
            self.say("\n".join(table.lines))

    def started(self, device: Device) -> None:
        self.say(device.name, "bold")
        if device.note:
            self.say(device.note)

    def doing(self, activity: str) -> None:
        if activity != self._activity:
            self._activity, self._since = activity, time.monotonic()
        self._spinner.update(text=Text(printable(activity)))

    def note(self, text: str) -> None:
        self.say(text, "dim")

    def warning(self, text: str) -> None:
        self.say(_hanging(f"warning: {text}"), "yellow")

    def baseline(self, workload: Task, found: Baseline, ceilings: Ceilings) -> None:
        self.say(f"{workload.label}: the baseline is {found.name}")
        self.field("libraries", wording.libraries(found))
        self.field("ceilings", wording.ceilings(ceilings))

    def rewrite(self, rewrite: Rewrite, standing: Standing) -> None:
        parent = standing.population.members.get(rewrite.parent or "")
        origin = f", from {parent.name}" if parent else ""
        name = self._tagged(rewrite.name, standing)
        self.say(f"{name}{origin}, by {rewrite.author}: {rewrite.hypothesis}".rstrip(": "))
        self.note("  " + wording.rewrite_fate(rewrite, standing.population).partition("\n")[0])

    def spending(self, cost: Cost) -> None:
        self._cost = cost

    def trial(self, trial: Trial, standing: Standing, spent: float) -> None:
        name = f"trial {trial.number}, {trial.kernel} {wording.settings(trial.params)}".strip()
        name = self._tagged(name, standing)
        if standing.population.members[trial.source_hash].rewrite:
            pass  # It is told as a whole, once its tuning is over.
        elif trial.status not in (Status.OK, Status.UNFIT):
            self._failures += 1
            if self._failures <= _FAILURES_SHOWN:
                self.say(_hanging(f"{name}: {trial.status}: {trial.message}"), "red")
            elif self._failures == _FAILURES_SHOWN + 1:
                self.note("further failures go only to trials.jsonl and the report")
        elif standing.baseline is None:
            self.say(_hanging(f"{name}: {trial.message or 'compiled, and passed the quick check'}"))
        leader = self._leaders.setdefault(trial.workload, trial)
        if (trial.speedup or 0) > (leader.speedup or 0):
            self._leaders[trial.workload] = trial
        status = printable(self._status(standing))
        panel = rich.table.Table.grid()
        for row in (self._spinner, ProgressBar(1, spent, 60), Text(status.replace("; ", "\n"))):
            panel.add_row(row)
        self._live.update(panel)
        if not self._console.is_terminal and time.monotonic() > self._next_plain:
            self._next_plain = time.monotonic() + _PLAIN_INTERVAL_S
            self.say(f"{spent:.0%} of the budget; {status}" if spent else status)

    def verdict(self, verdict: Verdict, standing: Standing) -> None:
        trial = next(t for t in reversed(standing.trials) if t.number == verdict.trial)
        again = [kept.number for kept, _ in standing.population.kept[-2:]] == [trial.number] * 2
        decision = "measured again" if again and verdict.findings else verdict.decision
        style = {"kept": "green", "reverted": "dim", "rejected": "red"}[verdict.decision]
        line = f"trial {trial.number} {decision} ({trial.kernel}): {verdict.message}"
        self.say(_hanging(self._tagged(line.removesuffix(": "), standing)), style)
        if verdict.findings:
            self.say(
                f"  against the baseline: {wording.verdict(verdict.findings.measurement)}", style
            )
        elif verdict.decision == "rejected":
            self._leaders.pop(standing.workload.label, None)

    def conclusion(self, title: str, verdict: str, lines: list[tuple[str, str]]) -> None:
        self.say(f"\n{title}")
        self.say(verdict, "bold")
        for label, text in lines:
            self.field(label, text)

    def _keep_company(self) -> None:
        while not self._closed.wait(_TICK_S):
            now = time.monotonic()
            text = f"{self._activity}: {now - self._since:.0f} s so far"
            if self._console.is_terminal:
                if self._activity and now - self._since > _SILENCE_S:
                    self._spinner.update(text=Text(printable(text)))
            elif self._activity and now - self._last_word > self._patience_s:
                self._patience_s *= 2
                self._print(text, "dim")

    def _tagged(self, text: str, standing: Standing) -> str:
        tag = self._tags.get(standing.workload.label)
        return f"[{tag}] {text}" if tag else text

    def _status(self, standing: Standing) -> str:
        parts = [self._tagged(counted(len(standing.trials), "trial"), standing)]
        champion, baseline = standing.champion, standing.baseline
        if champion and (measured := champion.findings.measurement):
            parts.append(
                f"best {measured.speedup.ratio:.3f}× {measured.baseline}, "
                f"{measured.roofline_share:.0%} of the roofline"
            )
        leader = self._leaders.get(standing.workload.label)
        if baseline and leader and leader.time_us:
            share = baseline.floor_s * 1e6 / leader.time_us
            parts.append(f"leading trial {leader.speedup:.2f}×, {share:.0%} (unconfirmed)")
        if self._cost:
            parts.append(
                f"{len(standing.population.rewrites)} rewrites, {wording.spending(self._cost)}"
            )
        return "; ".join(parts)
