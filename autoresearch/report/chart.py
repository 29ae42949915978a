"""`progress.png`: each trial's speedup, and what was kept."""

import io
import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autoresearch.search.progress import Standing
from autoresearch.trial import Status, Verdict


def progress_chart(standings: Sequence[Standing], verdicts: Sequence[Verdict]) -> bytes:
    columns = 1 if len(standings) < 4 else 2
    rows = math.ceil(len(standings) / columns)
    figure = Figure(figsize=(8 * columns, 4 * rows), dpi=110, layout="constrained")
    for place, standing in enumerate(standings, start=1):
        _draw(figure.add_subplot(rows, columns, place), standing, verdicts)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _draw(axes: Axes, standing: Standing, verdicts: Sequence[Verdict]) -> None:
    axes.set_title(standing.workload.label)
    if (baseline := standing.baseline) is None:
        why = (
            "Not timed by the last command" if standing.ceilings else "No device: nothing was timed"
        )
        axes.text(0.5, 0.5, why, ha="center")
        axes.set_axis_off()
        return
    own = {trial.number for trial in standing.trials}
    rejected = {verdict.trial for verdict in verdicts if verdict.decision == "rejected"}
    good = [t for t in standing.trials if t.status is Status.OK and t.number not in rejected]
    failed = [t for t in standing.trials if t.status is not Status.OK or t.number in rejected]
    kept = [
        (verdict.elapsed_s, verdict.findings.measurement.speedup.ratio)
        for verdict in verdicts
        if verdict.trial in own and verdict.findings and verdict.findings.measurement
    ]
    speedups = [trial.speedup or 0.0 for trial in good]
    axes.plot([t.elapsed_s for t in good], speedups, ".", ms=4, color="0.6", label="trial")
    axes.plot(
        [t.elapsed_s for t in failed], [0] * len(failed), "x", color="C3", label="unfit or failed"
    )
    times, ratios = [time for time, _ in kept], [ratio for _, ratio in kept]
    axes.step(times, ratios, "o-", where="post", color="C2", label="kept")
    axes.axhline(1, color="C0", label=baseline.name)
    axes.axhline(baseline.time_us / (baseline.floor_s * 1e6), color="k", ls=":", label="roofline")
    axes.set(xlabel="seconds", ylabel=f"speed over {baseline.name}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=5, frameon=False)
